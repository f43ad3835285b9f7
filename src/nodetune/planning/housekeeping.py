"""Chooses the housekeeping cores: as few as will do, since pods lose them."""

from __future__ import annotations

import math
from collections import Counter

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import InputError
from nodetune.model.machine import Core, Machine

_DEFAULT_SHARE = 0.04
_LARGE_MACHINE_CPUS = 32


def choose(
    machine: Machine, asked_cores: int | None, *, places_pods: bool = False
) -> tuple[CpuSet, list[str]]:
    total = len(machine.cores)
    if asked_cores is not None and asked_cores >= total:
        raise InputError(
            f"cpus.housekeeping_cores = {asked_cores} leaves none of the {total} cores to isolate",
            hint=f"ask for at most {total - 1}",
        )
    picker = _Picker(machine, asked_cores)
    wanted = asked_cores or max(1, round(total * _DEFAULT_SHARE))
    reasons = [
        f"the profile asks for {asked_cores} of {total} cores"
        if asked_cores
        else f"about 4% of {total} cores is {wanted}",
        f"CPU {machine.online.first} boots the machine and keeps its time",
    ]

    for node in _nodes_with_fast_io(machine):
        if picker.grow_to(1, on_node=node):
            reasons.append(f"NUMA node {node} has a fast NIC or NVMe drive, whose IRQs stay local")

    for node in _nodes_for_gpu_pods(machine) if places_pods else ():
        if picker.grow_to(1, on_node=node):
            reasons.append(f"pods kept on NUMA node {node} need a CPU there that no pod can take")

    for_vectors = machine.cpus_for_irqs(len(machine.irqs))
    if asked_cores is None and for_vectors > len(picker.cpus):
        per_node = Counter(irq.numa_node for irq in machine.irqs if irq.numa_node is not None)
        for node, count in sorted(per_node.items()):
            picker.grow_to(machine.cpus_for_irqs(count), on_node=node, total_limit=for_vectors)
        picker.grow_to(for_vectors)
        reasons.append(f"{len(machine.irqs)} IRQs need the vectors of {for_vectors} CPUs")

    while len(picker.chosen) < wanted and picker.take():
        pass
    if any(core.efficiency for core in picker.chosen):
        reasons.append("efficiency cores go first, since pods miss them least")
    if len({gpu.numa_node for gpu in machine.gpus}) > 1:
        reasons.append("cores come from where each GPU has the most local CPUs left")
    return picker.cpus, reasons


def cores_for(machine: Machine, cpus: float, *, places_pods: bool = False) -> int | None:
    """Return the fewest cores that give that many CPUs. None where they would leave pods none."""
    widest = max(len(core.cpus) for core in machine.cores)
    for cores in range(math.ceil(cpus / widest), len(machine.cores)):
        if len(choose(machine, cores, places_pods=places_pods)[0]) >= cpus:
            return cores
    return None


def _nodes_with_fast_io(machine: Machine) -> list[int]:
    """Return the NUMA nodes with a fast NIC, and then those with an NVMe drive."""
    nodes = [
        device.numa_node
        for kind in ("fast-nic", "nvme")
        for device in machine.devices
        if device.kind == kind and device.numa_node is not None
    ]
    return list(dict.fromkeys(nodes))


def _nodes_for_gpu_pods(machine: Machine) -> list[int]:
    """Return the NUMA nodes with a GPU, or all of them where no GPU's node is known."""
    every = [node for node, cpus in machine.numa_nodes.items() if cpus]
    with_gpus = [node for node in every if any(gpu.numa_node == node for gpu in machine.gpus)]
    return (with_gpus or every) if len(every) > 1 else []


class _Picker:
    def __init__(self, machine: Machine, asked_cores: int | None) -> None:
        self._machine = machine
        self._asked_cores = asked_cores
        self._gpus_on = Counter(gpu.numa_node for gpu in machine.gpus if gpu.numa_node is not None)
        boot_core, *self._free = machine.cores
        self.chosen = [boot_core]
        self.cpus = boot_core.cpus

    def grow_to(self, cpus: int, on_node: int | None = None, total_limit: int = 0) -> bool:
        """Take cores until that many CPUs are chosen, and return whether that was possible."""
        where = self._machine.online if on_node is None else self._machine.numa_nodes.get(on_node)
        while where and len(self.cpus & where) < cpus:
            if 0 < total_limit <= len(self.cpus) or not self.take(on_node):
                return False
        return bool(where)

    def take(self, on_node: int | None = None) -> bool:
        free_on: Counter[int | None] = Counter()
        for core in self._free:
            free_on[core.numa_node] += len(core.cpus)
        taken_on = Counter(core.numa_node for core in self.chosen)

        def cost(core: Core) -> tuple[object, ...]:
            gpus = self._gpus_on[core.numa_node] if core.numa_node is not None else 0
            left = free_on[core.numa_node] - len(core.cpus)
            share_left = left / gpus if gpus else float("inf")
            # Sharing a cache with cores that are already chosen leaves other caches to pods.
            own_cache = not core.cache_group & self.cpus
            spread = taken_on[core.numa_node]
            return (share_left == 0, not core.efficiency, -share_left, spread, own_cache)

        room = self._room_in_cpus()
        small_enough = [core for core in self._free if len(core.cpus) <= room]
        candidates = [core for core in small_enough if on_node in (None, core.numa_node)]
        if not candidates:
            return False
        best = min(candidates, key=cost)
        self._free.remove(best)
        self.chosen.append(best)
        self.cpus |= best.cpus
        return True

    def _room_in_cpus(self) -> int:
        online = len(self._machine.online)
        if self._asked_cores is not None:
            return online if len(self.chosen) < self._asked_cores else 0
        return online // (5 if online >= _LARGE_MACHINE_CPUS else 2) - len(self.cpus)
