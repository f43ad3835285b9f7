"""`nodetune-node boot`: brings the node to its plan before the kubelet starts."""

from __future__ import annotations

import os
from dataclasses import replace

from nodetune.model import paths
from nodetune.model.changes import Change, Restart
from nodetune.node.apply.local import pre_start
from nodetune.node.apply.local.runner import run_steps
from nodetune.node.apply.local.start_decision import at_boot
from nodetune.node.apply.local.this_node import plan_for_this_hardware
from nodetune.node.apply.scheduling import Consent, Step, schedule
from nodetune.node.apply.trial import watcher
from nodetune.node.knobs import first_boot, toolkit
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.linux import files
from nodetune.node.platform import Platform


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
