"""Installs the units that widen placed pods if the shared pool changes while the agent is down."""

from __future__ import annotations

from nodetune.claims import Claims
from nodetune.knobs import units
from nodetune.knobs.knob import DesiredState, Knob
from nodetune.model import paths
from nodetune.model.changes import Change, Run
from nodetune.platforms.kubelet.flavour import DEFAULT_KUBELET_ROOT
from nodetune.platforms.platform import Platform
from nodetune.rendering import render

_WATCH, _SERVICE = "nodetune-follow-pool.path", "nodetune-follow-pool.service"


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, KNOB.name)
    wanted = bool(desired.tiers and desired.tiers.profile.tiers.places_pods)
    if wanted:
        usual = f"{DEFAULT_KUBELET_ROOT}/cpu_manager_state"
        checkpoint = node.kubelet.checkpoint_path if node.kubelet else usual
        for unit in (_WATCH, _SERVICE):
            claims.file(f"{paths.UNIT_FOLDER}/{unit}", render(unit, checkpoint=checkpoint))
    link = units.enabled(node, _WATCH, wanted)
    found = [*claims.changes(), *link]
    # A snapshot does not show whether a path unit is active, so that goes with its link.
    if not link:
        return found
    if wanted:
        return [*found, Run(f"start {_WATCH}", ["systemctl", "start", "--no-block", _WATCH])]
    # With a pattern, a unit that is not loaded is no error.
    return [Run(f"stop {_WATCH}", ["systemctl", "stop", f"{_WATCH}*"]), *found]


KNOB = Knob("placement", "Placement", changes)
