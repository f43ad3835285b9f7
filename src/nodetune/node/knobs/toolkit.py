"""Installs `nodetune-node`, and the units that run it at boot."""

from __future__ import annotations

from functools import lru_cache

from nodetune.files.rendering import render
from nodetune.model import paths
from nodetune.model.changes import Change, Remove, Write
from nodetune.model.snapshot import to_text
from nodetune.node.knobs import migration, start_hook, units
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.platform import Platform

_UNITS = (paths.APPLY_UNIT, paths.CONFIRM_UNIT)


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, KNOB.name)
    links = [change for unit in _UNITS for change in units.enabled(node, unit, bool(desired.plan))]
    if desired.plan is None:
        marks = [p for p in (paths.SWITCHED_OFF, paths.CHECKS_FAILED) if p in node.snapshot.files]
        installed = node.snapshot.facts.get("program_digest") or install(node, desired)
        leftovers = [paths.PROGRAM, *marks] if installed else marks
        return [*links, *claims.changes(), *(Remove(path) for path in leftovers)]
    for unit in _UNITS:
        claims.file(
            f"{paths.UNIT_FOLDER}/{unit}",
            render(unit, flavour=node.flavour, runtime=node.runtime_daemon),
        )
    claims.files(start_hook.files(node, desired.plan))
    retired = migration.remove_retired_files(node)
    return [*install(node, desired), *claims.changes(), *links, *retired]


def install(node: Platform, desired: DesiredState) -> list[Change]:
    """Install the desired program where the node has another.

    A rollback does so too: it runs the program, and the installed one may be damaged.
    """
    if not (desired.program and (desired.plan or node.ledger.entries)):
        return []
    if not node.program_differs(desired.program):
        return []
    seen = node.snapshot.facts.get("program_digest")
    read_by = [*paths.SERVICES] if desired.plan else []
    return [Write(paths.PROGRAM, _as_text(desired.program), seen, None, 0o755, read_by)]


# The changes of a whole fleet share one copy.
_as_text = lru_cache(maxsize=1)(to_text)

KNOB = Knob("toolkit", "nodetune-node and its boot units", changes)
PROGRAM_KNOB = Knob("program", "nodetune-node", install)
