"""Changes to systemd units that several knobs need."""

from __future__ import annotations

from collections.abc import Sequence

from nodetune.model import paths
from nodetune.model.changes import (
    MANAGER,
    Change,
    Disturbs,
    Enable,
    Forget,
    Remove,
    Restart,
    Run,
    Write,
)
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.platform import Platform

_RELOAD = Run("reload systemd", ["systemctl", "daemon-reload"], Disturbs.SERVICE, MANAGER)


def enabled(
    node: Platform, unit: str, wanted: bool, wanted_by: str = paths.BOOT_TARGET
) -> list[Change]:
    present = paths.enabling_link(unit, wanted_by) in node.snapshot.links
    return [] if present == wanted else [Enable(unit, wanted, wanted_by)]


def with_trigger(node: Platform, unit: str, wanted: bool, changes: list[Change]) -> list[Change]:
    """Return the changes, with those that enable and start a path or timer unit, or undo that."""
    # A snapshot does not show whether such a unit is active, so that goes with its link.
    if not (link := enabled(node, unit, wanted)):
        return changes
    if wanted:
        return [*changes, *link, Run(f"start {unit}", ["systemctl", "start", "--no-block", unit])]
    # With a pattern, a unit that is not loaded is no error.
    return [Run(f"stop {unit}", ["systemctl", "stop", f"{unit}*"]), *changes, *link]


def alters_files(changes: list[Change]) -> bool:
    return any(not isinstance(change, Forget) for change in changes)


def then_restart(
    node: Platform, unit: str, changes: list[Change], disturbs: Disturbs = Disturbs.NOTHING
) -> list[Change]:
    """Return the changes, with a restart if the unit would otherwise run on outdated files."""
    if node.is_stale(unit) or (alters_files(changes) and node.is_running(unit)):
        return [*changes, Restart(unit, disturbs)]
    return changes


def stop(node: Platform, unit: str) -> list[Change]:
    return [Run(f"stop {unit}", ["systemctl", "stop", unit])] if node.is_running(unit) else []


def then_start_own_unit(
    node: Platform, desired: DesiredState, unit: str, changes: list[Change]
) -> list[Change]:
    """Return the changes, with the reload and restart that one of nodetune's units needs."""
    # systemd loads a new unit on demand; only a change to a loaded one needs a reload.
    own_file, found = f"{paths.UNIT_FOLDER}/{unit}", list(changes)
    loaded = [c for c in changes if isinstance(c, Write) and (c.seen or c.path != own_file)]
    for write in loaded:
        write.read_by = [MANAGER, unit]
    if loaded or node.is_stale(MANAGER):
        found.append(_RELOAD)
    outdated = loaded or node.readable_plan != desired.plan or node.program_differs(desired.program)
    if outdated or node.is_stale(unit) or not node.is_running(unit):
        found.append(Restart(unit))
    return found


def then_reload_and_restart(
    node: Platform, units: Sequence[str], changes: list[Change], disturbs: Disturbs
) -> list[Change]:
    """Return the changes to other units' drop-ins, with the reload and restarts they need."""
    outdated = {unit for unit in units if node.is_stale(unit) and node.is_stale(MANAGER)}
    for change in changes:
        if isinstance(change, (Write, Remove)):
            unit = change.path.split("/")[-2].removesuffix(".d")
            change.read_by = [MANAGER, unit]
            outdated.add(unit)
    if not outdated:
        return changes
    running = [unit for unit in sorted(outdated) if node.is_running(unit) or node.is_stale(unit)]
    return [*changes, _RELOAD, *(Restart(unit, disturbs) for unit in running)]
