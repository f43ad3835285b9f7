"""Collects the files that describe a machine's hardware."""

from __future__ import annotations

from nodetune.model.snapshot import Snapshot
from nodetune.node.linux.collecting import add_files
from nodetune.node.linux.interrupts import parse_descriptions
from nodetune.node.linux.irq_affinity import affinity_path
from nodetune.node.linux.tree import Tree

_CPU = "/sys/devices/system/cpu"
# Nothing here identifies a host or can hold a secret, so a capture is safe to share.
_HARDWARE = (
    f"{_CPU}/online",
    f"{_CPU}/cpu*/topology/thread_siblings*",
    f"{_CPU}/cpu*/topology/core_cpus*",
    f"{_CPU}/cpu*/topology/physical_package_id",
    f"{_CPU}/cpu*/cache/index3/shared_cpu_*",
    f"{_CPU}/cpu*/cpu_capacity",
    f"{_CPU}/cpu*/cpufreq/cpuinfo_max_freq",
    "/sys/devices/cpu_atom/cpus",
    "/sys/devices/system/node/online",
    "/sys/devices/system/node/node*/cpulist",
    "/sys/devices/system/node/node*/cpumap",
    "/sys/bus/pci/devices/*/class",
    "/proc/irq/*/node",
    affinity_path("*"),
    "/proc/interrupts",
)
# Display, network, NVMe and accelerator classes.
_PCI_CLASSES = ("0x03", "0x02", "0x0108", "0x12")
# A capture holds no links, so this file has the target of a device's, which names its bridges.
PCI_PATH = "nodetune-path"
_PCI_DETAILS = (
    *(PCI_PATH, "vendor", "numa_node", "local_cpulist", "local_cpus"),
    *("net/*/speed", "virtio*/net/*/speed"),
)


def collect_hardware(tree: Tree) -> Snapshot:
    snapshot = Snapshot()
    add_files(snapshot, tree, *_HARDWARE)
    for address in snapshot.children("/sys/bus/pci/devices"):
        device = f"/sys/bus/pci/devices/{address}"
        if snapshot.value(f"{device}/class").startswith(_PCI_CLASSES):
            add_files(snapshot, tree, *(f"{device}/{name}" for name in _PCI_DETAILS))
            if target := tree.link(device):
                snapshot.files[f"{device}/{PCI_PATH}"] = target
    if "/proc/interrupts" in snapshot.files:
        # The counts run to megabytes on a large node, and only the names matter here.
        rows = parse_descriptions(snapshot.files["/proc/interrupts"])
        snapshot.files["/proc/interrupts"] = "".join(f"{irq}: {name}\n" for irq, name in rows)
    return snapshot
