"""Reads a `Machine` from the files that `hardware.collect_hardware` put in a snapshot."""

from __future__ import annotations

import re

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import InputError, failing_as
from nodetune.model.gpu_rule import is_gpu
from nodetune.model.machine import Core, Device, Irq, Machine
from nodetune.model.snapshot import Snapshot
from nodetune.node.linux.hardware import PCI_PATH

_CPU = "/sys/devices/system/cpu"
_NODE = "/sys/devices/system/node"
_PCI = "/sys/bus/pci/devices"
_BRIDGE = r"(?<=/)(?:pci)?[0-9a-f]{4,}:[0-9a-f:.]+(?=/)"
# Mellanox and Amazon: their cards are fast even where the link reports no speed.
_FAST_NIC_VENDORS = ("0x15b3", "0x1d0f")
_FAST_NIC_MBITS = 25_000
# Favoured cores of one design differ by a few percent; efficiency cores by a quarter or more.
_EFFICIENCY_BELOW = 0.85


def read_machine(snapshot: Snapshot) -> Machine:
    online = _read_online(snapshot)
    nodes = _read_numa_nodes(snapshot, online)
    cores = _read_cores(snapshot, online, nodes)
    devices = _read_devices(snapshot, online, nodes)
    return Machine(online, cores, nodes, devices, _read_irqs(snapshot))


def _cpus(snapshot: Snapshot, list_path: str, mask_path: str = "") -> CpuSet:
    with failing_as(list_path):
        listed = CpuSet.parse(snapshot.value(list_path))
        return listed or CpuSet.from_mask(snapshot.value(mask_path))


def _number(snapshot: Snapshot, path: str) -> int | None:
    """Return the number in a file, or None where it is missing or -1, which means unknown."""
    value = snapshot.value(path)
    return int(value) if re.fullmatch("[0-9]{1,18}", value) else None


def _numbered(snapshot: Snapshot, folder: str, prefix: str) -> list[int]:
    matches = (re.fullmatch(prefix + "([0-9]{1,9})", name) for name in snapshot.children(folder))
    return sorted(int(match[1]) for match in matches if match)


def _read_online(snapshot: Snapshot) -> CpuSet:
    if online := _cpus(snapshot, f"{_CPU}/online"):
        return online
    # The kernel shows a topology for online CPUs only.
    described = [
        str(cpu)
        for cpu in _numbered(snapshot, _CPU, "cpu")
        if f"{_CPU}/cpu{cpu}/topology/physical_package_id" in snapshot.files
    ]
    if not described:
        raise InputError(
            f"no CPUs are described under {_CPU[1:]}", hint="save a machine with `nodetune capture`"
        )
    return CpuSet.parse(",".join(described))


def _read_numa_nodes(snapshot: Snapshot, online: CpuSet) -> dict[int, CpuSet]:
    ids = {*_numbered(snapshot, _NODE, "node"), *_cpus(snapshot, f"{_NODE}/online")}
    return {
        node: online & _cpus(snapshot, f"{_NODE}/node{node}/cpulist", f"{_NODE}/node{node}/cpumap")
        for node in sorted(ids)
    } or {0: online}


def _read_cores(snapshot: Snapshot, online: CpuSet, nodes: dict[int, CpuSet]) -> tuple[Core, ...]:
    efficiency = _read_efficiency_cpus(snapshot, online)
    node_of = {cpu: node for node, cpus in nodes.items() for cpu in cpus}
    cores = []
    unplaced = online
    while unplaced:
        cpu = unplaced.first
        topology, cache = f"{_CPU}/cpu{cpu}/topology", f"{_CPU}/cpu{cpu}/cache/index3"
        siblings = _cpus(
            snapshot, f"{topology}/thread_siblings_list", f"{topology}/thread_siblings"
        ) or _cpus(snapshot, f"{topology}/core_cpus_list", f"{topology}/core_cpus")
        core = Core(
            cpus=siblings & unplaced | CpuSet.of([cpu]),
            socket=_number(snapshot, f"{topology}/physical_package_id") or 0,
            numa_node=node_of.get(cpu),
            cache_group=_cpus(snapshot, f"{cache}/shared_cpu_list", f"{cache}/shared_cpu_map"),
            efficiency=cpu in efficiency,
        )
        cores.append(core)
        unplaced -= core.cpus
    return tuple(cores)


def _read_efficiency_cpus(snapshot: Snapshot, online: CpuSet) -> CpuSet:
    if atoms := _cpus(snapshot, "/sys/devices/cpu_atom/cpus"):
        return atoms
    for measure in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = {cpu: _number(snapshot, f"{_CPU}/cpu{cpu}/{measure}") or 0 for cpu in online}
        limit = _EFFICIENCY_BELOW * max(speeds.values())
        if slow := CpuSet.of(cpu for cpu, speed in speeds.items() if 0 < speed < limit):
            return slow
    return CpuSet()


def _read_devices(
    snapshot: Snapshot, online: CpuSet, nodes: dict[int, CpuSet]
) -> tuple[Device, ...]:
    with_cpus = {node: cpus for node, cpus in nodes.items() if cpus}
    fast_links = {
        path.split("/")[5]
        for path in snapshot.files
        if path.endswith("/speed") and (_number(snapshot, path) or 0) >= _FAST_NIC_MBITS
    }
    devices = []
    for address in snapshot.children(_PCI):
        folder = f"{_PCI}/{address}"
        pci_class, vendor = snapshot.value(f"{folder}/class"), snapshot.value(f"{folder}/vendor")
        kind = _device_kind(pci_class, vendor, address in fast_links)
        if kind is None:
            continue
        local = online & _cpus(snapshot, f"{folder}/local_cpulist", f"{folder}/local_cpus")
        node = _number(snapshot, f"{folder}/numa_node")
        if node not in with_cpus:
            holders = [node for node, cpus in with_cpus.items() if (local or online) <= cpus]
            node = holders[0] if holders else None
        cpus = (local or online) if node is None else with_cpus[node]
        upstream = re.findall(_BRIDGE, snapshot.value(f"{folder}/{PCI_PATH}"))
        devices.append(Device(address, kind, node, cpus, tuple(upstream)))
    return tuple(devices)


def _device_kind(pci_class: str, vendor: str, fast_link: bool) -> str | None:
    if is_gpu(pci_class, vendor):
        return "gpu"
    if pci_class.startswith("0x0108"):
        return "nvme"
    if pci_class.startswith("0x02"):
        infiniband = pci_class.startswith("0x0207")
        return "fast-nic" if fast_link or infiniband or vendor in _FAST_NIC_VENDORS else "nic"
    return None


def _read_irqs(snapshot: Snapshot) -> tuple[Irq, ...]:
    rows = re.findall(r"(?m)^(\d{1,9}): (.*)$", snapshot.files.get("/proc/interrupts", ""))
    names = {int(number): " ".join(name.split()) for number, name in rows}
    return tuple(
        Irq(number, names.get(number, ""), _number(snapshot, f"/proc/irq/{number}/node"))
        for number in sorted(names or _numbered(snapshot, "/proc/irq", ""))
    )
