"""Loads the profile's kernel modules, and then looks for the settings that they should bring."""

from __future__ import annotations

from nodetune.model.changes import Change, Require, Run
from nodetune.node.knobs import modules, sysctls, sysfs
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.platform import Platform


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    plan = desired.plan
    if plan is None or not (due := modules.not_loaded(node, plan)):
        return []
    absent = {**sysctls.absent(node, plan), **sysfs.absent(node, plan)}
    return [
        *(Run(f"load {name}", ["modprobe", name]) for name in due),
        *(Require(path, problem) for path, problem in absent.items()),
    ]


KNOB = Knob("module_loading", "Loading kernel modules", changes)
