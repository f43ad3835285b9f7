"""Installs and starts the flight recorder's unit. Its history stays until a rollback."""

from __future__ import annotations

from nodetune.files.rendering import render
from nodetune.model import paths
from nodetune.model.changes import Change, Remove
from nodetune.node.knobs import migration, units
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform

_UNIT = paths.RECORDER_UNIT
_UNIT_FILE = f"{paths.UNIT_FOLDER}/{_UNIT}"
# A snapshot has this in place of the history, which is large. It also makes the folder ours.
_README = f"{paths.RECORDER_FOLDER}/README"
_ABOUT = "`nodetune why` reads this history, and `nodetune rollback` removes it.\n"


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims, has_history = Claims(node, KNOB.name), _README in node.ledger.entries
    wanted = bool(desired.plan and desired.plan.has_recorder)
    if wanted:
        claims.file(_UNIT_FILE, render(_UNIT))
    if wanted or (desired.plan and has_history):
        claims.file(_README, _ABOUT)
    found = [*claims.changes(), *units.enabled(node, _UNIT, wanted)]
    if has_history and not desired.plan:
        found = [*(Remove(paths.HISTORY + end) for end in ("", "-journal", ".damaged")), *found]
    if not wanted or desired.switched_off:
        return [*units.stop(node, _UNIT), *found]
    # systemd does not read the README.
    unread = [_README, _UNIT_FILE] if migration.recorder_unit_skips_reload(node) else [_README]
    without_reload = [change for change in found if getattr(change, "path", "") in unread]
    of_the_unit = [change for change in found if change not in without_reload]
    return [*without_reload, *units.then_start_own_unit(node, desired, _UNIT, of_the_unit)]


KNOB = Knob(
    "recorder",
    "Flight recorder",
    changes,
    switchable=True,
    reads=Reads(files=[_README]),
)
