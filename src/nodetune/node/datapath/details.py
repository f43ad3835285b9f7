"""Collects what the data-path checks and `compare` need, beyond a machine's layout.

Some of it can identify a host or hold a secret, so a capture keeps only the traits made from it.
"""

from __future__ import annotations

import re

from nodetune.model.snapshot import Snapshot, to_text
from nodetune.node.linux.collecting import add_files, add_links
from nodetune.node.linux.hardware import PCI_PATH, collect_hardware
from nodetune.node.linux.tree import Tree

PCI, RDMA = "/sys/bus/pci/devices", "/sys/class/infiniband"
DMI = "/sys/class/dmi/id"
KUBELET_CONFIG = "/var/lib/kubelet/config.yaml"
PEER_MEMORY_MODULES = ("nvidia_peermem", "nv_peer_mem", "efa_nv_peermem")
ERROR_COUNTERS = (
    *("symbol_error", "port_rcv_errors", "link_downed", "link_error_recovery"),
    *("local_link_integrity_errors", "excessive_buffer_overrun_errors"),
)
_FILES = (
    *("/proc/cmdline", "/proc/meminfo", "/proc/uptime", "/proc/version"),
    "/proc/sys/kernel/osrelease",
    "/proc/driver/nvidia/version",
    "/proc/driver/nvidia/gpus/*/information",
    *(f"{DMI}/{name}" for name in ("sys_vendor", "product_name", "bios_version")),
    "/sys/hypervisor/type",
    "/sys/devices/system/node/node*/meminfo",
    "/sys/devices/system/cpu/cpu0/microcode/version",
    "/sys/devices/system/cpu/cpufreq/policy*/scaling_governor",
    "/sys/kernel/mm/transparent_hugepage/enabled",
    "/sys/kernel/mm/memory_peers/*/version",
    "/sys/module/nvidia/version",
    "/sys/module/amdgpu/version",
    *(f"/sys/module/{name}/initstate" for name in PEER_MEMORY_MODULES),
    *(f"{RDMA}/*/{name}" for name in ("fw_ver", "board_id", "parent", "device/net/*/flags")),
    *(f"{RDMA}/*/ports/*/{name}" for name in ("state", "phys_state", "rate", "link_layer")),
    *(f"{RDMA}/*/ports/*/counters/{name}" for name in ERROR_COUNTERS),
)
_LINK = [f"{when}_link_{what}" for when in ("current", "max") for what in ("width", "speed")]
_OF_A_DEVICE = (*_LINK, "device", "iommu_group/type", "vbios_version", "ras/*_err_count")
NVSWITCH_CLASS = "0x0680"
_CPUINFO = r"(?m)^(model name|CPU part|cpu|microcode|flags)[ \t]*: ?(.*)$"
_ACS = 0x000D
_EXTENDED_CAPABILITIES = 0x100


def collect_details(tree: Tree) -> Snapshot:
    snapshot = collect_hardware(tree)
    add_files(snapshot, tree, *_FILES)
    if not snapshot.matching("/sys/devices/system/cpu/cpufreq/*"):
        add_files(snapshot, tree, "/sys/devices/system/cpu/cpu*/cpufreq/scaling_governor")
    add_links(snapshot, tree, f"{RDMA}/*/device", f"{RDMA}/*/device/net/*/master/device")
    for parent in snapshot.matching(f"{RDMA}/*/parent"):  # a software device's interface
        add_files(snapshot, tree, f"/sys/class/net/{snapshot.value(parent)}/flags")
    _add_devices(snapshot, tree)
    _add_processor(snapshot, tree)
    config = tree.read(f"/boot/config-{snapshot.value('/proc/sys/kernel/osrelease')}")
    if config is not None:
        options = re.findall(r"(?m)^CONFIG_(DMABUF_MOVE_NOTIFY|PCI_P2PDMA)=y", to_text(config))
        snapshot.facts["dma_buf_options"] = options
    return snapshot


def acs_control(config: bytes) -> int | None:
    """Return a port's ACS control register: 0 without ACS, and None if it cannot be read."""
    if len(config) <= _EXTENDED_CAPABILITIES:
        return None
    offset, seen = _EXTENDED_CAPABILITIES, set()
    while offset >= _EXTENDED_CAPABILITIES and offset not in seen:
        seen.add(offset)
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header == 0xFFFFFFFF:  # what a device that is gone reads as
            return None
        if header & 0xFFFF == _ACS:
            return int.from_bytes(config[offset + 6 : offset + 8], "little")
        offset = header >> 20 & 0xFFC
    return 0


def _add_devices(snapshot: Snapshot, tree: Tree) -> None:
    bridges: set[str] = set()
    for address in snapshot.children(PCI):
        folder = f"{PCI}/{address}"
        if snapshot.value(f"{folder}/class").startswith(NVSWITCH_CLASS):
            add_files(snapshot, tree, f"{folder}/vendor")
        if f"{folder}/vendor" in snapshot.files:
            add_files(snapshot, tree, *(f"{folder}/{name}" for name in _OF_A_DEVICE))
            add_links(snapshot, tree, f"{folder}/driver", f"{folder}/physfn")
            above = snapshot.value(f"{folder}/{PCI_PATH}").split("/")[:-1]
            bridges.update(name for name in above if re.fullmatch(r"[0-9a-f:]+\.\d", name))
    add_files(snapshot, tree, *(f"{PCI}/{bridge}/{name}" for bridge in bridges for name in _LINK))
    snapshot.facts["acs"] = {b: acs_control(tree.read(f"{PCI}/{b}/config") or b"") for b in bridges}


def _add_processor(snapshot: Snapshot, tree: Tree) -> None:
    """Keep the distinct values of /proc/cpuinfo, which repeats them for each CPU."""
    found: dict[str, set[str]] = {}
    for key, value in re.findall(_CPUINFO, to_text(tree.read("/proc/cpuinfo") or b"")):
        found.setdefault(key, set()).add(value.strip())
    snapshot.facts["cpuinfo"] = {key: sorted(values) for key, values in found.items()}
