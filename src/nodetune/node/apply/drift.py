"""Works out how a node differs from its own plan."""

from __future__ import annotations

from dataclasses import replace

from nodetune.model.changes import Forget
from nodetune.node.apply.scheduling import Step, schedule
from nodetune.node.knobs import first_boot
from nodetune.node.knobs.boot import boot_args
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.platform import Platform
from nodetune.planning.kernel_args import after_boot
from nodetune.planning.planner import make_plan


def steps(node: Platform) -> tuple[list[Step], str | None]:
    """Return the steps back to its plan, and why its kernel arguments may wait, if they may."""
    plan = node.readable_plan
    if plan and plan.fingerprint == after_boot(node.machine, plan.profile).fingerprint:
        plan = make_plan(node.machine, plan.profile, plan)
    desired = DesiredState(
        plan, switched_off=node.switched_off, defers_arguments=first_boot.is_deferred(node)
    )
    found, why_missing = schedule(node, desired), first_boot.why_arguments_missing(node, desired)
    if why_missing:
        due = (boot_args.KNOB, first_boot.KNOB)
        found = [Step(s.knob, [], s.now + s.later, s.error) if s.knob in due else s for s in found]
    # A file that has gone, such as an old kernel's entry, is no drift.
    real = [replace(s, now=[c for c in s.now if not isinstance(c, Forget)]) for s in found]
    return real, why_missing
