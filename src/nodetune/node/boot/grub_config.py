"""Regenerates grub.cfg, and keeps the old file unless only nodetune's arguments change."""

from __future__ import annotations

import posixpath
from collections.abc import Callable

from nodetune.model.changes import RebuildGrub
from nodetune.model.errors import InputError, NodetuneError
from nodetune.model.snapshot import Snapshot, to_text
from nodetune.node.boot import grub_arguments, grub_files, grub_menu
from nodetune.node.boot.firmware import BootPath, collect_boot
from nodetune.node.linux import files
from nodetune.node.linux.tree import Tree

_DISK_LINKS = {"UUID": "by-uuid", "PARTUUID": "by-partuuid", "LABEL": "by-label"}


def regenerate(
    change: RebuildGrub, tree: Tree, target: str, run: Callable[[list[str]], object]
) -> None:
    """`target` is where the tree's grub.cfg is on this machine."""
    # update-grub would overwrite the configuration in place, without a sync.
    with files.replacing(target) as aside:
        run(["grub-mkconfig", "-o", aside])
        config = files.read(aside)
        carried = grub_files.carries(config, change.kernel_args, change.titles)
        if not (grub_files.own_commands(config) and carried):
            raise NodetuneError(
                f"GRUB generated the wrong kernel arguments, so {grub_files.CONFIG} is unchanged",
                hint="look for a file in /etc/default/grub.d that sorts after nodetune's",
            )
        _require_the_same_other_arguments(tree, files.read(target), config, change.kernel_args)


def _require_the_same_other_arguments(tree: Tree, old: str, new: str, wanted: list[str]) -> None:
    snapshot = Snapshot()
    collect_boot(snapshot, tree)
    for start in BootPath(**snapshot.facts["boot"]).grub_starts:
        try:
            before = grub_menu.follow(_FilesWithConfig(tree, old), start, one_shot=False)
        except InputError:  # only a rollback gets here, and the old file has no entry to keep
            continue
        after = grub_menu.follow(_FilesWithConfig(tree, new), start, one_shot=False)
        for was, now in zip(before, after):
            old_words, new_words = (
                [_naming_the_device(tree, word) for word in entry.arguments] for entry in (was, now)
            )
            problem = grub_arguments.changed_by_regenerating(old_words, new_words, wanted)
            if problem:
                raise NodetuneError(f"{grub_files.CONFIG} is unchanged: {problem}")


def _naming_the_device(tree: Tree, word: str) -> str:
    """Return a `root=` with the device that it stands for, and any other word as it is.

    Where an image was built, the generator often had another name for the same device.
    """
    key, _, device = word.partition("=")
    if key != "root":
        return word
    kind, _, name = device.partition("=")
    if kind in _DISK_LINKS:
        device = f"/dev/disk/{_DISK_LINKS[kind]}/{name}"
    if not device.startswith("/dev/"):
        return word
    if target := tree.link(device):  # udev's links lead straight to the device
        device = posixpath.normpath(posixpath.join(posixpath.dirname(device), target))
    return f"root={device}"


class _FilesWithConfig:
    """The node's files as GRUB would find them with this grub.cfg, and with no trial boot."""

    def __init__(self, tree: Tree, config: str) -> None:
        self._tree, self._config = tree, config

    def read(self, path: str) -> str | None:
        if path == grub_files.CONFIG:
            return self._config
        content = None if path.endswith(f"/{grub_files.TRIAL_COUNTER}") else self._tree.read(path)
        return None if content is None else to_text(content)

    def exists(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name != grub_files.TRIAL_COUNTER and name in self._tree.names(folder)

    def matching(self, pattern: str) -> list[str]:
        return self._tree.glob(pattern)
