"""Installs the units that widen placed pods if the shared pool changes while the agent is down."""

from __future__ import annotations

from nodetune.files.rendering import render
from nodetune.model import paths
from nodetune.model.changes import Change
from nodetune.node.knobs import units
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.kubelet import cpu_checkpoint
from nodetune.node.kubelet.flavour import DEFAULT_KUBELET_ROOT
from nodetune.node.platform import Platform

_WATCH, _SERVICE = "nodetune-follow-pool.path", "nodetune-follow-pool.service"


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, KNOB.name)
    wanted = bool(desired.tiers and desired.tiers.profile.tiers.places_pods)
    if wanted:
        usual = f"{DEFAULT_KUBELET_ROOT}/{cpu_checkpoint.FILE_NAME}"
        checkpoint = node.kubelet.checkpoint_path if node.kubelet else usual
        for unit in (_WATCH, _SERVICE):
            claims.file(f"{paths.UNIT_FOLDER}/{unit}", render(unit, checkpoint=checkpoint))
    return units.with_trigger(node, _WATCH, wanted, claims.changes())


KNOB = Knob("placement", "Placement", changes)
