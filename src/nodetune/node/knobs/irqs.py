"""Moves device interrupts to housekeeping CPUs, near their device where there is room."""

from __future__ import annotations

from collections import Counter
from fnmatch import fnmatchcase

from nodetune.model.changes import Change, Disturbs
from nodetune.model.cpuset import CpuSet
from nodetune.model.machine import Irq
from nodetune.model.plan import Plan
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.linux.irq_affinity import affinity_path
from nodetune.node.linux.reads import MANAGED_IRQS, Reads
from nodetune.node.platform import Platform

DEFAULT_AFFINITY = "/proc/irq/default_smp_affinity"


def unmovable(node: Platform) -> list[Irq]:
    return [irq for irq in node.machine.irqs if irq.number in node.unmovable_irqs]


def left_alone(node: Platform, plan: Plan) -> list[Irq]:
    """Return the IRQs that `irqs.leave_alone` names."""
    patterns = plan.profile.irqs.leave_alone
    return [irq for irq in node.machine.irqs if any(fnmatchcase(irq.device, p) for p in patterns)]


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, KNOB.name)
    if desired.live_partition is None or node.is_image:
        return claims.changes()
    housekeeping = desired.live_partition.housekeeping
    machine, snapshot = node.machine, node.snapshot
    if DEFAULT_AFFINITY in snapshot.files:
        holds = CpuSet.from_mask(snapshot.value(DEFAULT_AFFINITY)) == housekeeping
        claims.setting(DEFAULT_AFFINITY, housekeeping.as_mask(), holds=holds)

    target_on = {}
    for numa_node, count in Counter(irq.numa_node for irq in machine.irqs).items():
        local = housekeeping & machine.numa_nodes.get(numa_node, CpuSet())  # type: ignore[arg-type]
        target_on[numa_node] = local if len(local) >= machine.cpus_for_irqs(count) else housekeeping
    fixed, excluded = set(unmovable(node)), set(left_alone(node, desired.live_partition))
    for irq in machine.irqs:
        path = affinity_path(irq.number)
        if path in snapshot.files and irq not in excluded:
            # Any part of housekeeping will do: irqbalance narrows each IRQ to one CPU.
            holds = irq in fixed or CpuSet.parse(snapshot.value(path)) <= housekeeping
            claims.setting(path, str(target_on[irq.numa_node]), holds=holds, per_boot=True)
    return claims.changes()


_READS = Reads(files=[DEFAULT_AFFINITY], questions=[MANAGED_IRQS])
KNOB = Knob(
    "irqs",
    "IRQ affinity",
    changes,
    reads=_READS,
    at_boot=True,
    switchable=True,
    disturbs=Disturbs.CPUS,
)
