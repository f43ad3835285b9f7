"""Where device interrupts may land."""

import pytest

from nodetune.model.cpuset import CpuSet
from nodetune.node.linux.irq_affinity import affinity_path
from nodetune.node.linux.service import Service

IRQBALANCE = "irqbalance.service"


@pytest.mark.needs_applied("irqs", "irqbalance")
def test_irqs_are_on_housekeeping_cpus(
    partitioned, unmovable_irqs, irqs_left_alone, expect_none, say
):
    """No movable IRQ may fire on an isolated CPU, apart from those in irqs.leave_alone.

    Fix: Stop whatever moved it, and run `nodetune apply` with the node's profile.
    """
    node, faults = partitioned.node, []
    partitioned.read("/proc/interrupts")
    assert node.machine.irqs, "neither /proc/interrupts nor /proc/irq lists an IRQ"
    exempt = unmovable_irqs | irqs_left_alone
    for irq in node.machine.irqs:
        # An IRQ without a controller, shown as "None", has no affinity.
        if irq.number in exempt or irq.name.startswith("None"):
            continue
        path = affinity_path(irq.number)
        cpus = CpuSet.parse(node.snapshot.value(path))
        if not cpus:
            faults.append(f"cannot read {path}")
        elif not cpus <= partitioned.plan.housekeeping:
            faults.append(f"IRQ {irq.number}, {irq.device}, may fire on CPUs {cpus}")
    expect_none(faults)
    left = f", and {len(irqs_left_alone)} are left alone" if irqs_left_alone else ""
    say(f"{len(unmovable_irqs)} of {len(node.machine.irqs)} are unmovable{left}")


@pytest.mark.needs_applied("irqs")
def test_new_irqs_go_to_housekeeping_cpus(partitioned):
    """The default IRQ mask has no isolated CPU in it.

    Fix: Run `nodetune apply` with the node's profile.
    """
    default = CpuSet.from_mask(partitioned.read("/proc/irq/default_smp_affinity"))
    stray = default & partitioned.plan.isolated
    assert not stray, f"default_smp_affinity includes the isolated CPUs {stray}"


@pytest.mark.needs_applied("irqbalance")
def test_irqbalance_bans_the_isolated_cpus(partitioned):
    """irqbalance's file and its running process both ban the isolated CPUs.

    Fix: Run `nodetune apply` with the node's profile, or restart irqbalance.
    """
    service = Service.read(partitioned.node.snapshot, IRQBALANCE)
    if service and any(path.startswith("/etc/") for path in service.environment_files):
        # Which of the two wins depends on its version.
        by_mask = CpuSet.from_mask(service.environment.get("IRQBALANCE_BANNED_CPUS", ""))
        by_list = CpuSet.parse(service.environment.get("IRQBALANCE_BANNED_CPULIST", ""))
        unbanned = partitioned.plan.isolated - (by_mask & by_list)
        assert not unbanned, f"irqbalance's file does not ban CPUs {unbanned}"
    running = partitioned.audit["irqbalance_ban"]
    if running is None:
        is_running = partitioned.node.is_running(IRQBALANCE)
        assert not is_running, "cannot read the environment of irqbalance's process in /proc"
    else:
        open_to_irqs = partitioned.plan.isolated - CpuSet.parse(running)
        assert not open_to_irqs, f"the running irqbalance does not ban CPUs {open_to_irqs}"
