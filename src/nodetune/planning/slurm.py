"""Names CPUs as Slurm does: by their place in hwloc's tree, not by the kernel's numbers."""

from __future__ import annotations

from nodetune.model.cpuset import CpuSet
from nodetune.model.machine import Core, Machine


def abstract_cpus(machine: Machine, cpus: CpuSet) -> CpuSet:
    """Return Slurm's abstract ids for these CPUs, as `CpuSpecList` takes them."""
    sockets = {
        socket: CpuSet.union(core.cpus for core in machine.cores if core.socket == socket)
        for socket in {core.socket for core in machine.cores}
    }

    def place(core: Core) -> list[int]:
        """hwloc nests these groups by size, and orders each level by its lowest CPU."""
        socket = sockets[core.socket]
        node = socket if core.numa_node is None else machine.numa_nodes[core.numa_node]
        groups = [
            socket,
            node & socket or socket,
            core.cache_group & socket or core.cpus,
            core.cpus,
        ]
        return [group.first for group in sorted(groups, key=len, reverse=True)]

    # slurmd leaves out Intel's efficiency cores, which have one thread, and keeps Arm's.
    has_smt = len(machine.online) > len(machine.cores)
    is_x86 = has_smt or any("APIC" in irq.name for irq in machine.irqs)
    kept = [c for c in machine.cores if not (is_x86 and c.efficiency and len(c.cpus) == 1)]
    threads = sum(len(core.cpus) for core in kept) // len(kept)
    return CpuSet.of(
        index * threads + thread
        for index, core in enumerate(sorted(kept, key=place))
        if core.cpus & cpus
        for thread in range(threads)
    )
