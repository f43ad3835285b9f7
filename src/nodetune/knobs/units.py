"""Changes to systemd units that several knobs need."""

from __future__ import annotations

from nodetune.model import paths
from nodetune.model.changes import Change, Enable, Forget, Restart
from nodetune.model.platform import Platform


def enabled(
    node: Platform, unit: str, wanted: bool, wanted_by: str = paths.BOOT_TARGET
) -> list[Change]:
    present = paths.enabling_link(unit, wanted_by) in node.snapshot.links
    return [] if present == wanted else [Enable(unit, wanted, wanted_by)]


def alters_files(changes: list[Change]) -> bool:
    return any(not isinstance(change, Forget) for change in changes)


def then_restart(
    node: Platform, unit: str, changes: list[Change], disturbs: str = ""
) -> list[Change]:
    """Adds a restart where the running unit would be, or already is, behind its files."""
    if node.is_stale(unit) or (alters_files(changes) and node.is_running(unit)):
        return [*changes, Restart(unit, disturbs)]
    return changes
