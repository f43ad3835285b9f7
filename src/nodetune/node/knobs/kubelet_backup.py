"""Backs up the kubelet's files, until it has come back healthy on the new ones."""

from __future__ import annotations

from dataclasses import asdict

from nodetune.model import documents, paths
from nodetune.model.changes import Change, Disturbs, Remove, Run, Write
from nodetune.model.ledger import Entry
from nodetune.model.snapshot import text_digest
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.platform import Platform


def save(node: Platform, desired: DesiredState, changes: list[Change]) -> list[Change]:
    kubelet, files, entries = node.kubelet, node.snapshot.files, node.ledger.entries
    # One without a checkpoint has never run here, as before a node joins, and proves nothing.
    if not (desired.plan and kubelet and kubelet.checkpoint_path in files):
        return []
    edited = [change.path for change in changes if isinstance(change, (Write, Remove))]
    touched = [path for path in edited if path != kubelet.checkpoint_path]
    # An earlier backup already holds files that are known to work.
    if not touched or paths.KUBELET_BACKUP in files:
        return []
    kept = {
        path: {"text": files.get(path), "entry": asdict(entries[path]) if path in entries else None}
        for path in touched
    }
    return [Write(paths.KUBELET_BACKUP, documents.dump({"files": kept}), None, None, 0o600)]


def confirm(
    node: Platform, desired: DesiredState, *, restarting: bool, saving: bool
) -> list[Change]:
    """Return the command that checks a running kubelet, and restores the backup if it fails."""
    # For a kubelet that is not running yet, nodetune-confirm.service does this later.
    unproven = desired.plan and (saving or paths.KUBELET_BACKUP in node.snapshot.files)
    if not (unproven and (restarting or node.is_running(node.flavour.unit))):
        return []
    summary = "undo the kubelet's change unless it comes back healthy"
    disturbs = Disturbs.CPUS if restarting else Disturbs.NOTHING
    return [Run(summary, [paths.PROGRAM, "confirm"], disturbs, locks=True)]


def clear(node: Platform, desired: DesiredState) -> list[Change]:
    """Return the changes that remove the mark of an undone change, and on rollback the backup."""
    obsolete = [paths.KUBELET_UNDONE, *([] if desired.plan else [paths.KUBELET_BACKUP])]
    return [Remove(path) for path in obsolete if path in node.snapshot.files]


def restore(node: Platform) -> list[Change]:
    """Return the changes that put the kubelet's files back as the backup has them."""
    files = node.snapshot.files
    backup = documents.load(files[paths.KUBELET_BACKUP], paths.KUBELET_BACKUP)["files"]
    found: list[Change] = []
    for path, saved in reversed(backup.items()):
        text, entry = saved["text"], saved["entry"] and Entry(**saved["entry"])
        seen = text_digest(files.get(path))
        found.append(Remove(path) if text is None else Write(path, text, seen, entry))
    return found
