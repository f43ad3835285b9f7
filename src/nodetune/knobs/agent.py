"""The tier agent's unit, and the gate that can hold the kubelet for it."""

from __future__ import annotations

from nodetune.knobs import units
from nodetune.knobs.claims import Claims
from nodetune.knobs.knob import Goal, Knob, render
from nodetune.model import paths
from nodetune.model.changes import MANAGER, Change, Restart, Run, Write
from nodetune.model.distribution import KUBELET
from nodetune.model.platform import Platform

_UNIT = paths.AGENT_UNIT
_GATE = f"{paths.UNIT_FOLDER}/{KUBELET}.d/90-nodetune-gate.conf"


def changes(node: Platform, goal: Goal) -> list[Change]:
    claims = Claims(node, KNOB.name)
    # nodeadm starts the runtime and the kubelet itself, late in the boot.
    wanted_by = KUBELET if node.distribution.name == "nodeadm" else paths.BOOT_TARGET
    if goal.tiers:
        text = render(_UNIT, distribution=node.distribution, wanted_by=wanted_by)
        claims.file(f"{paths.UNIT_FOLDER}/{_UNIT}", text)
        if goal.tiers.profile.tiers.gate == "strict":
            claims.file(_GATE, render("kubelet-gate.conf", gate=_GATE))
    files = claims.changes()
    # systemd loads a new unit on demand; only a change to a loaded one needs a reload.
    loaded = [c for c in files if isinstance(c, Write) and (c.seen or c.path == _GATE)]
    for write in loaded:
        write.read_by = [MANAGER, _UNIT]
    found = [*files, *units.enabled(node, _UNIT, bool(goal.tiers), wanted_by)]
    if goal.tiers is None or goal.switched_off:
        return [*_stop(node), *found]
    if loaded or node.is_stale(MANAGER):
        found.append(Run("reload systemd", ["systemctl", "daemon-reload"], "gpu-pods", MANAGER))
    behind = loaded or node.plan != goal.plan or node.program_differs(goal.program)
    if behind or node.is_stale(_UNIT) or not node.is_running(_UNIT):
        found.append(Restart(_UNIT))
    return found


def _stop(node: Platform) -> list[Change]:
    stop = Run(f"stop {_UNIT}", ["systemctl", "stop", _UNIT])
    found: list[Change] = [stop] if node.is_running(_UNIT) else []
    has_set_pods = found or paths.AGENT_ORIGINALS in node.snapshot.files
    if has_set_pods and node.snapshot.facts["program_digest"]:
        found.append(Run("restore the pods' cgroups", [paths.PROGRAM, "release"]))
    return found


KNOB = Knob("agent", "Tier agent", changes, switchable=True)
