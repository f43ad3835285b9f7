"""Installs and starts the flight recorder's unit. Its history stays until a rollback."""

from __future__ import annotations

from nodetune.claims import Claims
from nodetune.knobs import units
from nodetune.knobs.knob import DesiredState, Knob
from nodetune.model import paths
from nodetune.model.changes import Change, Remove
from nodetune.model.reads import Reads
from nodetune.platforms.platform import Platform
from nodetune.rendering import render

_UNIT = paths.RECORDER_UNIT
# A snapshot has this in place of the history, which is large. It also makes the folder ours.
_README = f"{paths.RECORDER_FOLDER}/README"
_ABOUT = "`nodetune why` reads this history, and `nodetune rollback` removes it.\n"


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims, has_history = Claims(node, KNOB.name), _README in node.ledger.entries
    wanted = bool(desired.plan and desired.plan.has_recorder)
    if wanted:
        claims.file(f"{paths.UNIT_FOLDER}/{_UNIT}", render(_UNIT))
    if wanted or (desired.plan and has_history):
        claims.file(_README, _ABOUT)
    found = [*claims.changes(), *units.enabled(node, _UNIT, wanted)]
    if has_history and not desired.plan:
        found = [*(Remove(paths.HISTORY + end) for end in ("", "-journal", ".damaged")), *found]
    if not wanted or desired.switched_off:
        return [*units.stop(node, _UNIT), *found]
    # systemd does not read that file, so writing it must cause no reload.
    readme = [change for change in found if getattr(change, "path", "") == _README]
    of_the_unit = [change for change in found if change not in readme]
    return [*readme, *units.then_start_own_unit(node, desired, _UNIT, of_the_unit)]


KNOB = Knob(
    "recorder",
    "Flight recorder",
    changes,
    switchable=True,
    reads=Reads(files=[_README]),
)
