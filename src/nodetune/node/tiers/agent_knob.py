"""Installs the tier agent's unit, and the optional gate that makes the kubelet wait for it."""

from __future__ import annotations

from nodetune.files.rendering import render
from nodetune.model import paths
from nodetune.model.changes import Change, Run
from nodetune.node.knobs import toolkit, units
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.kubelet.flavour import KUBELET
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform

_UNIT = paths.AGENT_UNIT
_GATE = f"{paths.UNIT_FOLDER}/{KUBELET}.d/90-nodetune-gate.conf"


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, KNOB.name)
    if desired.tiers:
        text = render(_UNIT, flavour=node.flavour, runtime=node.runtime_daemon)
        claims.file(f"{paths.UNIT_FOLDER}/{_UNIT}", text)
        if desired.tiers.profile.tiers.gate == "strict":
            claims.file(_GATE, render("kubelet-gate.conf", gate=_GATE))
    link = units.enabled(node, _UNIT, bool(desired.tiers), node.flavour.agent_wanted_by)
    found = [*claims.changes(), *link]
    if desired.tiers is None or desired.switched_off:
        return [*_stop(node, desired), *found]
    return units.then_start_own_unit(node, desired, _UNIT, found)


def _stop(node: Platform, desired: DesiredState) -> list[Change]:
    found = units.stop(node, _UNIT)
    has_set_pods = found or node.snapshot.files.keys() & {paths.AGENT_ORIGINALS, paths.AGENT_PLACED}
    if has_set_pods and (node.snapshot.facts["program_digest"] or toolkit.install(node, desired)):
        found.append(Run("restore the pods' cgroups", [paths.PROGRAM, "release"]))
    return found


_READS = Reads(
    files=[
        paths.AGENT_DUE_AT_BOOT,
        paths.AGENT_STATUS,
        paths.AGENT_ORIGINALS,
        paths.AGENT_PLACED,
        paths.FIRST_ATTACH,
        "/sys/kernel/sched_ext/state",
    ]
)
KNOB = Knob("agent", "Tier agent", changes, reads=_READS, switchable=True)
