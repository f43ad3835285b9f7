"""The one check of a host that asks the knobs. Every other works out what is due by itself."""

from nodetune.model import paths
from nodetune.model.changes import Forget, Reboot, Restart, flatten
from nodetune.node.apply.scheduling import schedule
from nodetune.node.knobs.knob import DesiredState
from nodetune.planning.kernel_args import after_boot


def test_node_matches_its_plan(context, arguments_deferred, pytestconfig, expect_none):
    """The hardware is what the plan was made for, and `nodetune apply` has nothing to change.

    Fix: Bring offline CPUs back online. Otherwise run `nodetune apply` with the node's profile.
    """
    stored = context.stored_plan
    assert stored, "the node has no plan"
    assert stored.fingerprint, "the node has not yet made a plan for its own hardware"
    machine, pending = context.node.machine, pytestconfig.nodetune_pending
    if "boot_args" in pending:  # such as nosmt, which the plan already allows for
        machine = after_boot(machine, stored.profile)
    expect_none(_hardware_changes(stored, machine))
    # Under another profile than its own, the node differs by design.
    if stored.profile == context.plan.profile:
        left_out = ("boot_args", "first_boot") if arguments_deferred else ()
        expect_none(_drift(context.node, context.plan, {*left_out, *pending}))


def _hardware_changes(plan, machine):
    faults = []
    for role, cpus in (("housekeeping", plan.housekeeping), ("isolated", plan.isolated)):
        if offline := cpus - machine.online:
            faults.append(f"the plan's {role} CPUs {offline} are offline")
    if unplanned := machine.online - plan.housekeeping - plan.isolated:
        faults.append(f"CPUs {unplanned} are online, but not in the plan")
    if not faults and plan.fingerprint != machine.fingerprint:
        faults.append("its cores, NUMA nodes or GPUs have changed since the plan was made")
    return faults


def _drift(node, plan, left_out):
    desired = DesiredState(plan, switched_off=node.switched_off)
    # Knobs that need the same reload share it, so leaving one out would hand it to the next.
    for step in schedule(node, desired):
        if step.knob.name in left_out:
            continue
        yield from [step.error] if step.error else step.knob.problems(node, desired)
        for change in flatten(step.now + step.later):
            if _is_drift(node, change):
                yield f"needs: {change}"


def _is_drift(node, change):
    """A pending reboot and a stopped service each have a check of their own."""
    if isinstance(change, Restart) and change.unit in paths.SERVICES:
        return node.is_running(change.unit)
    return not isinstance(change, Forget | Reboot)
