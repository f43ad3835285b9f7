"""Warnings about a plan, and whether it needs the kubelet's Topology Manager."""

from __future__ import annotations

from nodetune.model.machine import Machine
from nodetune.model.plan import Plan

_TOPOLOGY_MANAGER_MAX_NODES = 8


def wants_topology_manager(machine: Machine) -> bool:
    """Return whether GPUs span NUMA nodes, on a machine that the Topology Manager accepts."""
    # Without it, the kubelet pins a pod's CPUs with no regard to its GPU's socket.
    spans_nodes = len({gpu.numa_node for gpu in machine.gpus} - {None}) > 1
    return spans_nodes and len(machine.numa_nodes) <= _TOPOLOGY_MANAGER_MAX_NODES


def warnings(machine: Machine, plan: Plan) -> list[str]:
    if not plan.profile.cpus.partition:
        return []
    found = []
    needed = machine.cpus_for_irqs(len(machine.irqs))
    if needed > len(plan.housekeeping):
        found.append(
            f"{len(machine.irqs)} IRQs need the vectors of about {needed} CPUs, and housekeeping "
            f"has {len(plan.housekeeping)}: reserve more cores, or configure fewer NIC queues"
        )
    if machine.online.first not in plan.housekeeping:
        found.append(
            f"the boot CPU {machine.online.first} is not in housekeeping, "
            "and the kernel keeps its tick running regardless"
        )
    if len(machine.numa_nodes) > _TOPOLOGY_MANAGER_MAX_NODES:
        found.append(
            f"the Topology Manager is left off: the kubelet accepts {_TOPOLOGY_MANAGER_MAX_NODES} "
            f"NUMA nodes, and this machine has {len(machine.numa_nodes)}"
        )
    if plan.profile.cpus.isolation == "domain":
        found.append(
            "domain isolation stops load balancing on isolated CPUs: pods must pin each thread"
        )
    for gpu in machine.gpus:
        if gpu.numa_node is None:
            found.append(f"the NUMA node of GPU {gpu.pci} is unknown")
        if not gpu.cpus & plan.isolated:
            found.append(f"GPU {gpu.pci} has no isolated CPU near it")
        elif plan.profile.tiers.places_pods and not gpu.cpus & plan.housekeeping:
            found.append(
                f"GPU {gpu.pci} has no housekeeping CPU near it, so its pods also get the far CPU "
                f"{plan.housekeeping.last}: add a core of {gpu.cpus} with cpus.housekeeping"
            )
    return found
