"""nodetune's own program on the node, and the unit that runs it at boot."""

from __future__ import annotations

from nodetune.knobs import units
from nodetune.knobs.claims import Claims
from nodetune.knobs.knob import Goal, Knob, render
from nodetune.model import paths
from nodetune.model.changes import Change, Remove, Write
from nodetune.model.platform import Platform
from nodetune.model.snapshot import to_text


def changes(node: Platform, goal: Goal) -> list[Change]:
    claims = Claims(node, KNOB.name)
    installed = node.snapshot.facts.get("program_digest")
    if goal.plan is None:
        leftovers = [paths.PROGRAM] * bool(installed) + [paths.SWITCHED_OFF] * node.switched_off
        return [
            *units.enabled(node, paths.APPLY_UNIT, False),
            *claims.changes(),
            *(Remove(path) for path in leftovers),
        ]
    claims.file(f"{paths.UNIT_FOLDER}/{paths.APPLY_UNIT}", render(paths.APPLY_UNIT))
    program: list[Change] = []
    if goal.program and node.program_differs(goal.program):
        text = to_text(goal.program)
        program = [Write(paths.PROGRAM, text, installed, None, 0o755, [paths.AGENT_UNIT])]
    return [*program, *claims.changes(), *units.enabled(node, paths.APPLY_UNIT, True)]


KNOB = Knob("toolkit", "nodetune-node and its boot unit", changes)
