"""Sets how much memory containers may lock, which RDMA needs."""

from __future__ import annotations

from nodetune.claims import Claims
from nodetune.knobs import units
from nodetune.knobs.knob import DesiredState, Knob
from nodetune.model import paths
from nodetune.model.changes import Change, Disturbs, Write
from nodetune.model.service import Service
from nodetune.platforms.platform import Platform
from nodetune.rendering import render


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims, unit = Claims(node, KNOB.name), node.runtime_unit
    if limit := _limit(desired):
        drop_in = f"{paths.UNIT_FOLDER}/{unit}.d/zz-nodetune-memlock.conf"
        claims.file(drop_in, render("memlock.conf", limit=limit))
    disturbs = node.runtime.restart_disturbs if node.runtime else Disturbs.SERVICE
    return units.then_reload_and_restart(node, [unit], claims.changes(), disturbs)


def problems(node: Platform, desired: DesiredState) -> list[str]:
    if not (limit := _limit(desired)):
        return []
    writes: list[Change] = [c for c in changes(node, desired) if isinstance(c, Write)]
    service = Service.read(node.after(writes).snapshot, node.runtime_unit)
    if service is None:
        return [f"containers.memlock needs {node.runtime_unit}"]
    if service.settings.get("LimitMEMLOCK", [])[-1:] != [limit]:
        return [f"a later drop-in of {node.runtime_unit} overrules LimitMEMLOCK; remove that"]
    conflicts = node.runtime.memlock_conflicts() if node.runtime else []
    return [f"{conflict} overrules containers.memlock; remove that" for conflict in conflicts]


def _limit(desired: DesiredState) -> str | None:
    asked = desired.plan.profile.containers.memlock if desired.plan else None
    return "infinity" if asked == "unlimited" else asked


KNOB = Knob("memlock", "Locked memory in containers", changes, problems)
