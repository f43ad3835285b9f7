"""Reduces a node to the values that others of its shape should share. None is a secret.

Captures store these, so a key keeps its name and its meaning.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nodetune.compare.sharing import KERNEL_ARGS, KUBELET_SETTINGS, SET, shareable
from nodetune.fleet.gpus.speeds import SPEEDS
from nodetune.model.gpu_rule import AMD
from nodetune.model.machine import Device, Machine
from nodetune.model.snapshot import Snapshot, setting_in
from nodetune.node.datapath.details import DMI, PCI, RDMA
from nodetune.node.datapath.gpu_faults import ACS_REDIRECTS
from nodetune.node.datapath.rdma_ports import read_ports
from nodetune.node.gpu.selftest.results import GpuResult
from nodetune.node.linux import cmdline
from nodetune.node.linux.machine import read_machine

# A count, a text or a table of texts, by key. What is not known has no key.
Traits = dict[str, Any]
MEMORY, JITTER = "memory_gib", "jitter.timer_p99_us"
GPU_TEST, LAUNCHES = "gpu_test.", "gpu_test.launch_p99_us"
# No trait: it says what the node has, but could not be read.
UNREAD = "unread"

# Virtio, Google, Microsoft and Amazon attach these as pods need them, but for EFA and local disks.
_ATTACHED_VENDORS = ("0x1af4", "0x1ae0", "0x1414", "0x1d0f")
_AMAZONS_FIXED = ("0xefa", "0xcd")


def traits_of(details: Snapshot) -> Traits:
    machine = read_machine(details)
    found = {
        **_of_processor(details, machine),
        **_of_devices(details, machine),
        **_of_rdma(details),
        **_of_software(details, machine),
    }
    return {key: value for key, value in found.items() if value not in (None, "")}


def of_kubelet(version: str, settings: Mapping[str, Any]) -> Traits:
    table = {KUBELET_SETTINGS: shareable(KUBELET_SETTINGS, _flatten(settings))}
    return {"kubelet.version": version.removeprefix("Kubernetes "), **table} if version else table


def of_jitter(jitter: Mapping[str, Any]) -> Traits:
    """Return the worst isolated CPU's p99, from the jitter probe's result."""
    timers = [run["timer"] for run in jitter["runs"] if run["role"] == "isolated" and run["timer"]]
    return {JITTER: max(float(timer["p99_us"]) for timer in timers)} if timers else {}


def of_gpu_test(gpus: list[GpuResult]) -> Traits:
    """Return the worst of a node's GPUs in each figure."""
    found = {}
    for figure, worst in [*((speed, min) for speed in SPEEDS), ("launch_p99_us", max)]:
        if values := [value for gpu in gpus if (value := getattr(gpu.measurements, figure))]:
            found[GPU_TEST + figure] = worst(values)
    return found


def _of_processor(details: Snapshot, machine: Machine) -> Traits:
    cpuinfo = details.facts.get("cpuinfo", {})
    whole = re.findall(r"MemTotal: +(\d+)", details.value("/proc/meminfo"))
    by_node = _values(details, "/sys/devices/system/node/node*/meminfo")
    kib = sum(map(int, whole or re.findall(r"MemTotal: +(\d+)", " ".join(by_node))))
    return {
        "product": details.value(f"{DMI}/product_name"),
        # As x86-64, Arm and POWER name it.
        "cpus.model": _distinct(
            m for k in ("model name", "CPU part", "cpu") for m in cpuinfo.get(k, [])
        ),
        "cpus.online": len(machine.online),
        "cpus.threads_per_core": max(len(core.cpus) for core in machine.cores),
        "numa_nodes": len(machine.numa_nodes),
        MEMORY: round(kib / (1 << 20), 1) or None,
        "firmware.bios": details.value(f"{DMI}/bios_version"),
        "microcode": _distinct(cpuinfo.get("microcode", []))
        or details.value("/sys/devices/system/cpu/cpu0/microcode/version"),
    }


def _of_devices(details: Snapshot, machine: Machine) -> Traits:
    def value(address: str, name: str) -> str:
        return details.value(f"{PCI}/{address}/{name}")

    def is_fixed(device: Device) -> bool:
        if f"{PCI}/{device.pci}/physfn" in details.links:
            return False
        attached = value(device.pci, "vendor") in _ATTACHED_VENDORS
        return not attached or value(device.pci, "device").startswith(_AMAZONS_FIXED)

    gpus = machine.gpus
    nics = [d for d in machine.devices if d.kind.endswith("nic") and is_fixed(d)]
    disks = [d for d in machine.devices if d.kind == "nvme" and is_fixed(d)]
    found: Traits = {}
    for kind, devices in (("gpus", gpus), ("nics", nics), ("nvme", disks)):
        addresses = [device.pci for device in devices]
        models = (
            f"{value(a, 'vendor')}:{value(a, 'device')}" for a in addresses if value(a, "device")
        )
        # An idle GPU lowers its link's speed.
        speed = "max_link_speed" if kind == "gpus" else "current_link_speed"
        found[f"{kind}.count"] = len(devices)
        found[f"{kind}.model"] = _distinct(models).replace("0x", "")
        found[f"{kind}.link_width"] = _distinct(value(a, "current_link_width") for a in addresses)
        found[f"{kind}.link_speed"] = _distinct(value(a, speed) for a in addresses)
    information = " ".join(_values(details, "/proc/driver/nvidia/gpus/*/information"))
    bioses = [*re.findall(r"Video BIOS:\s*([\w.]+)", information)]
    above = {bridge for gpu in gpus for bridge in gpu.upstream[1:]}
    acs = [details.facts.get("acs", {}).get(bridge) for bridge in above]
    return {
        **found,
        "gpus.numa_nodes": ",".join(sorted(str(gpu.numa_node) for gpu in gpus)),
        "gpus.firmware": _distinct([*bioses, *(value(gpu.pci, "vbios_version") for gpu in gpus)]),
        "gpus.iommu": _distinct(value(gpu.pci, "iommu_group/type") for gpu in gpus),
        "gpus.acs_redirects": None if None in acs or not acs else _any_redirect(acs),
    }


def _any_redirect(controls: list[int | None]) -> str:
    return "yes" if any((bits or 0) & ACS_REDIRECTS for bits in controls) else "no"


def _of_rdma(details: Snapshot) -> Traits:
    ports = read_ports(details)
    active = [port for port in ports if port.is_active]
    return {
        "rdma.active_ports": len(active) if ports or details.facts.get("live") else None,
        "rdma.rate": _distinct(port.rate for port in active),
        "rdma.firmware": _distinct(_values(details, f"{RDMA}/*/fw_ver")),
    }


def _of_software(details: Snapshot, machine: Machine) -> Traits:
    release = re.match(r"Linux version (\S+)", details.value("/proc/version"))
    nvidia = re.search(r"Module.*?\s(\d+(\.\d+)+)\s", details.value("/proc/driver/nvidia/version"))
    driver = details.value("/sys/module/nvidia/version") or (nvidia[1] if nvidia else "")
    has_amd = any(details.value(f"{PCI}/{gpu.pci}/vendor") == AMD for gpu in machine.gpus)
    driver = driver or (details.value("/sys/module/amdgpu/version") if has_amd else "")
    unloaded = "none" if machine.gpus and details.facts.get("live") and not has_amd else ""
    line = details.files.get("/proc/cmdline")
    return {
        "kernel.release": details.value("/proc/sys/kernel/osrelease") or (release and release[1]),
        KERNEL_ARGS: None if line is None else _arguments(line),
        "gpus.driver": driver or unloaded,
        "governor": _distinct(_values(details, "/sys/devices/system/cpu/*/scaling_governor")),
        "transparent_hugepages": setting_in(
            details.value("/sys/kernel/mm/transparent_hugepage/enabled")
        ),
    }


def _arguments(line: str) -> dict[str, str]:
    words = cmdline.arguments(line)
    # The boot after an apply has these, and the next does not.
    trial = cmdline.TRIAL_WORDS.split()
    passing = trial if set(trial) <= set(words) else []
    given: dict[str, list[str]] = {}
    for word in words:
        if word in passing:
            continue
        name, _, value = word.removeprefix('"').partition("=")
        given.setdefault(name.replace("-", "_"), []).append(value or SET)
    joined = ((name, " ".join(dict.fromkeys(values))) for name, values in given.items())
    return shareable(KERNEL_ARGS, joined)


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield (
                f"{prefix}{key}",
                value if isinstance(value, str) else json.dumps(value, default=str),
            )


def _values(details: Snapshot, pattern: str) -> list[str]:
    return [details.value(path) for path in details.matching(pattern)]


def _distinct(values: Iterable[str]) -> str:
    return " and ".join(sorted(set(values) - {""}))
