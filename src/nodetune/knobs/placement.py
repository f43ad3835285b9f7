"""Installs the units that widen placed pods if the shared pool changes while the agent is down."""

from __future__ import annotations

from nodetune.claims import Claims
from nodetune.knobs import units
from nodetune.knobs.knob import DesiredState, Knob
from nodetune.model import paths
from nodetune.model.changes import Change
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
    return units.with_trigger(node, _WATCH, wanted, claims.changes())


KNOB = Knob("placement", "Placement", changes)
