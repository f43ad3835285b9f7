"""Converges the node from its own plan, with no controller: at boot, and for `off` and `on`."""

from __future__ import annotations

import os
from dataclasses import replace

from nodetune.model import paths
from nodetune.model.changes import Change, Restart
from nodetune.model.errors import InputError, NodetuneError
from nodetune.model.plan import Plan
from nodetune.model.profile import Cpus
from nodetune.node.apply import pre_start
from nodetune.node.apply.executor import Executor
from nodetune.node.apply.reads import reads_for
from nodetune.node.apply.scheduling import Consent, Step, schedule
from nodetune.node.apply.start_settings import at_boot
from nodetune.node.apply.trial import watcher
from nodetune.node.knobs import first_boot, toolkit
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.linux import files
from nodetune.node.platform import Platform
from nodetune.node.snapshots import live
from nodetune.planning.planner import make_plan


def read_this_node() -> Platform:
    return Platform(live.read_snapshot(reads_for()))


def boot() -> None:
    node = pre_start.read_node()
    watcher.schedule(node)
    desired = DesiredState(plan_for_this_hardware(node), switched_off=node.switched_off)
    # A run that lost power can leave the plan without the agent.
    installed = f"{paths.UNIT_FOLDER}/{paths.AGENT_UNIT}" in node.snapshot.files
    if installed and not desired.switched_off and not node.is_running(node.flavour.unit):
        os.makedirs(os.path.dirname(paths.AGENT_DUE_AT_BOOT), exist_ok=True)
        files.write(paths.AGENT_DUE_AT_BOOT, b"")

    run_steps(boot_steps(node, desired))


def boot_steps(node: Platform, desired: DesiredState) -> list[Step]:
    def due(knob: Knob) -> bool:
        # Without a plan, this boot is finishing a rollback.
        return knob.at_boot or (node.plan is None and knob is toolkit.KNOB)

    steps = [Step(first_boot.KNOB, first_boot.update_marker(node, desired), [])]
    for step in schedule(node, desired, Consent.LOCAL, due):
        # A restart from here would deadlock: those units are ordered after this one.
        now: list[Change] = [change for change in step.now if not isinstance(change, Restart)]
        try:
            if desired.plan and not step.error:
                now = at_boot(node, desired.plan, step.knob, now)
            steps.append(replace(step, now=now))
        except Exception as error:  # other people's files can hold anything
            steps.append(Step(step.knob, [], [], f"{step.knob.title}: {error}"))
    return steps


def switch_off() -> None:
    switch(off=True)


def switch_on() -> None:
    switch(off=False)


def switch(*, off: bool) -> None:
    node = read_this_node()
    if paths.PLAN not in node.snapshot.files:
        raise NodetuneError(
            "this node has no plan", hint="run `nodetune apply`, with the node's --profile, first"
        )
    # Switching off needs only the ledger.
    desired = DesiredState(node.readable_plan if off else node.plan, switched_off=off)
    if off:
        files.write(paths.SWITCHED_OFF, b"")
    else:
        files.remove(paths.SWITCHED_OFF)
    run_steps(schedule(node, desired, Consent.LOCAL, lambda knob: knob.switchable))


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


def run_steps(steps: list[Step], executor: Executor | None = None) -> None:
    """Execute every step, even after one has failed, and then raise the failures together."""
    executor, failures = executor or Executor("/"), []
    for step in steps:
        if step.error:
            failures.append(step.error)
        # The next boot needs the program to finish a rollback.
        if not step.now or (failures and step.knob is toolkit.KNOB):
            continue
        try:
            unmovable = executor.execute(step.now).unmovable
        except NodetuneError as error:
            failures.append(str(error))
            continue
        for change in step.now:
            print(f"{change}{' (unmovable)' if getattr(change, 'path', '') in unmovable else ''}")
    if failures:
        raise NodetuneError("; ".join(failures))
