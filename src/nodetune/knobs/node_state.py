"""Installs the timer that looks for drift, for the metrics that alerts need."""

from __future__ import annotations

from nodetune.claims import Claims
from nodetune.knobs import units
from nodetune.knobs.knob import DesiredState, Knob
from nodetune.model import paths
from nodetune.model.changes import Change
from nodetune.platforms.platform import Platform
from nodetune.rendering import render

_TIMER, _SERVICE = "nodetune-state.timer", "nodetune-state.service"


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, KNOB.name)
    wanted = bool(desired.plan and desired.plan.profile.metrics.node_state)
    if wanted:
        claims.files({f"{paths.UNIT_FOLDER}/{unit}": render(unit) for unit in (_TIMER, _SERVICE)})
    return units.with_trigger(node, _TIMER, wanted, claims.changes())


KNOB = Knob("node_state", "Drift metrics", changes)
