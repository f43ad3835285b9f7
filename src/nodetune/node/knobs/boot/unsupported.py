"""Says why the kernel arguments cannot be set. It still rolls back what an earlier run set."""

from __future__ import annotations

from nodetune.model.errors import InputError
from nodetune.node.boot.firmware import GRUB
from nodetune.node.knobs.boot.loader import BootLoader, Place


class Unsupported(BootLoader):
    def detect(self) -> bool:
        return True

    def _places(self) -> list[Place]:
        return []

    def _command_lines(self) -> list[tuple[str, list[str]]]:
        loaders = self._path.loaders
        if len(loaders) > 1:
            names = " and ".join(loaders)
            raise InputError(
                f"it is unknown which of {names} starts; remove the one that is unused"
            )
        if loaders == [GRUB]:
            raise InputError("GRUB is on the EFI partition, but no grub.cfg is there or in /boot")
        if loaders:
            raise InputError(f"this system boots by {loaders[0]}")
        raise InputError(
            "there is no configuration of GRUB or systemd-boot; mount /boot and the EFI partition"
        )
