"""Reads the node that this program runs on, and fits its stored plan to its hardware."""

from __future__ import annotations

from dataclasses import replace

from nodetune.model.errors import InputError
from nodetune.model.plan import Plan
from nodetune.model.profile import Cpus
from nodetune.node.apply.reads import reads_for
from nodetune.node.platform import Platform
from nodetune.node.snapshots import live
from nodetune.planning.planner import make_plan


def read_this_node() -> Platform:
    return Platform(live.read_snapshot(reads_for()))


def plan_for_this_hardware(node: Platform) -> Plan | None:
    """Return the stored plan, made anew if the hardware has changed."""
    # A kubelet that reserves CPUs which are no longer there would not start.
    if node.plan is None:
        return None
    try:
        plan = node.fit(make_plan(node.machine, node.plan.profile, node.plan))
    except InputError as error:
        print(f"the plan does not fit this hardware, so the CPUs stay unpartitioned: {error}")
        profile = node.plan.profile
        plan = node.fit(make_plan(node.machine, replace(profile, cpus=Cpus(partition=False))))
    for warning in plan.warnings:
        print(warning)
    return plan
