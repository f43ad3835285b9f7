"""Sets kernel arguments through a drop-in for grub-mkconfig: Debian and Ubuntu."""

from __future__ import annotations

import contextlib

from nodetune.model.changes import Change, RebuildGrub, Write
from nodetune.model.errors import InputError
from nodetune.model.snapshot import text_digest
from nodetune.node.boot import grub_arguments, grub_files
from nodetune.node.knobs.boot import syntax
from nodetune.node.knobs.boot.grub import LINUX_SCRIPT, Grub
from nodetune.node.knobs.boot.loader import BootLoader, Place
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform


class GeneratedGrub(Grub):
    reads = Reads(files=[LINUX_SCRIPT])

    def detect(self) -> bool:
        if "boot" not in self._node.snapshot.facts:  # a saved machine, whose files are previewed
            return True
        if not self._path.generator_reads_drop_ins or grub_files.CONFIG in self._path.real:
            return False
        with contextlib.suppress(InputError):
            generated = grub_files.own_commands(self._files.get(grub_files.CONFIG, ""))
            return self._awaits_generator or (super().detect() and bool(generated))
        return False

    def _regenerated(self, changes: list[Change], wanted: list[str]) -> list[Change]:
        if grub_files.CONFIG not in self._files:
            return changes
        places = [place for place in super()._places() if place.path == grub_files.CONFIG]
        keys = dict.fromkeys(place.key for place in [*places, *self._in_custom_scripts()])
        kinds = [key.partition(syntax.MENU_ENTRY) for key in keys]
        titles = [title for _, is_entry, title in kinds if is_entry]
        copied = any(getattr(change, "path", "").startswith("/etc/grub.d/") for change in changes)
        done = grub_files.carries(self._files[grub_files.CONFIG], wanted, titles) and not copied
        return changes if done else [*changes, RebuildGrub(wanted, titles)]

    def problems(self, wanted: list[str]) -> list[str]:
        found = super().problems(wanted)
        if self._node.is_image:
            return found
        found += self._changed_by_regenerating(wanted)
        sources = {place.key for place in self._in_custom_scripts()}
        return found + [
            f"the default entry '{place.key.partition(':')[2]}' is only in "
            f"{grub_files.CONFIG}, and "
            "regenerating that would drop it; put it in /etc/grub.d/40_custom"
            for place in super()._places()
            if place.path == grub_files.CONFIG
            and place.key.startswith(syntax.MENU_ENTRY)
            and place.key not in sources
        ]

    def _changed_by_regenerating(self, wanted: list[str]) -> list[str]:
        """Foresee what the executor would find in the generator's output."""
        if not any(isinstance(change, RebuildGrub) for change in self.changes(wanted)):
            return []
        config, script = self._files[grub_files.CONFIG], self._files.get(LINUX_SCRIPT, "")
        found = []
        for boot in self._known_boots:
            if (
                boot.file == grub_files.CONFIG
                and boot.linux
                and grub_files.is_own(config, boot.linux)
            ):
                found.append(grub_arguments.foresee(boot.arguments, self._defaults, script))
        return [problem for problem in found if problem]

    def next_arguments(self) -> list[str]:
        if self._awaits_generator:
            raise InputError(f"the image has no {grub_files.CONFIG} yet")
        return super().next_arguments()

    @property
    def _awaits_generator(self) -> bool:
        """Whether this is an image whose builder has yet to install the boot loader."""
        has_entries = self._node.snapshot.matching("*/loader/entries/*.conf")
        return self._node.is_image and not (self._path.loaders or has_entries)

    @property
    def _uses_drop_in(self) -> bool:
        return True

    def _places(self) -> list[Place]:
        return [place for place in super()._places() if place.path != grub_files.CONFIG]

    def _after(self, wanted: list[str]) -> BootLoader:
        edits = [without_generator(self._node, change) for change in self.changes(wanted)]
        return GeneratedGrub(self._node.after(edits))


def without_generator(node: Platform, change: Change) -> Change:
    """Replace a run of GRUB's generator with an edit of its output.

    The generator probes the disks that it runs on, which an image's builder would mislead.
    """
    if not isinstance(change, RebuildGrub):
        return change
    config = node.snapshot.files[grub_files.CONFIG]
    text = grub_files.with_arguments(config, change.kernel_args, change.titles)
    return Write(grub_files.CONFIG, text, text_digest(config), None)
