"""Where device interrupts may land."""

from nodetune.knobs import irqs
from nodetune.model.cpuset import CpuSet


def test_irqs_are_on_housekeeping_cpus(partitioned, expect_none, say):
    node = partitioned.node
    misplaced = {change.path: change.was for change in partitioned.drift("irqs") if change.record}
    expect_none(
        f"IRQ {irq.number}, {irq.device}, may fire on CPUs {misplaced[irqs.affinity_path(irq)]}"
        for irq in node.machine.irqs
        if irqs.affinity_path(irq) in misplaced
    )
    say(f"{len(irqs.unmovable(node))} of {len(node.machine.irqs)} are unmovable")


def test_new_irqs_go_to_housekeeping_cpus(partitioned):
    default = CpuSet.from_mask(partitioned.node.snapshot.value(irqs.DEFAULT_AFFINITY))
    stray = default & partitioned.plan.isolated
    assert not stray, f"default_smp_affinity includes the isolated CPUs {stray}"


def test_irqbalance_bans_the_isolated_cpus(partitioned, expect_none):
    needs = [f"needs: {change}" for change in partitioned.drift("irqbalance")]
    expect_none([*needs, *partitioned.problems("irqbalance")])
    running = partitioned.audit["irqbalance_ban"]
    if running is not None:
        open_to_irqs = partitioned.plan.isolated - CpuSet.parse(running)
        assert not open_to_irqs, f"the running irqbalance does not ban CPUs {open_to_irqs}"
