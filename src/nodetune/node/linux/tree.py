"""Read-only file trees whose symlinks never lead outside them."""

from __future__ import annotations

import fnmatch
import os
import posixpath
from abc import ABC, abstractmethod

from nodetune.model.errors import InputError

MAX_FILE_BYTES = 64 << 20
_MAX_LINK_HOPS = 40


class Tree(ABC):
    """A file tree, in which paths are absolute and `/` is the tree's root."""

    @abstractmethod
    def _read(self, resolved: str) -> bytes | None: ...

    @abstractmethod
    def _names(self, resolved: str) -> list[str]: ...

    @abstractmethod
    def _link(self, resolved: str) -> str | None: ...

    def read(self, path: str) -> bytes | None:
        return self._read(self.resolve(path))

    def names(self, folder: str) -> list[str]:
        return self._names(self.resolve(folder))

    def is_script(self, path: str) -> bool:
        return (self.read(path) or b"").startswith(b"#!")

    def link(self, path: str) -> str | None:
        folder, name = posixpath.split(path)
        return self._link(posixpath.join(self.resolve(folder), name))

    def glob(self, pattern: str) -> list[str]:
        """Expand the wildcards in a path. The paths returned need not exist."""
        found = [""]
        for part in pattern.strip("/").split("/"):
            if "*" not in part:
                found = [f"{folder}/{part}" for folder in found]
                continue
            found = [
                f"{folder}/{name}"
                for folder in found
                for name in sorted(fnmatch.filter(self.names(folder), part))
            ]
        return found

    def resolve(self, path: str) -> str:
        """Return the path with every symbolic link followed, as if the tree were the root."""
        resolved, hops = "", 0
        remaining = path.split("/")[::-1]
        while remaining:
            name = remaining.pop()
            if name in ("", "."):
                continue
            if name == "..":
                resolved = resolved.rpartition("/")[0]
                continue
            step = f"{resolved}/{name}"
            target = self._link(step)
            if target is None:
                resolved = step
                continue
            hops += 1
            if hops > _MAX_LINK_HOPS:
                raise InputError(f"{path} is a loop of symbolic links")
            remaining += target.split("/")[::-1]
            if target.startswith("/"):
                resolved = ""
        return resolved or "/"


class Folder(Tree):
    def __init__(self, root: str) -> None:
        self.prefix = os.path.abspath(root).rstrip("/")

    def resolve(self, path: str) -> str:
        # Under the real root the kernel follows links itself, much faster.
        return super().resolve(path) if self.prefix else path or "/"

    def is_script(self, path: str) -> bool:
        # Without reading it whole: a program can be larger than the agent may grow.
        real = self._path(self.resolve(path))
        if not (os.path.isfile(real) and os.access(real, os.R_OK)):
            return False
        with open(real, "rb") as file:
            return file.read(2) == b"#!"

    def _path(self, resolved: str) -> str:
        return self.prefix + resolved

    def _read(self, resolved: str) -> bytes | None:
        path = self._path(resolved)
        try:
            if not os.path.isfile(path):
                return None
            if os.path.getsize(path) > MAX_FILE_BYTES:
                raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
            with open(path, "rb") as file:
                return file.read()
        except OSError:
            return None

    def _names(self, resolved: str) -> list[str]:
        try:
            return os.listdir(self._path(resolved))
        except OSError:
            return []

    def _link(self, resolved: str) -> str | None:
        try:
            return os.readlink(self._path(resolved))
        except OSError:
            return None


class ImageRoot(Folder):
    """An image's root, without /proc, /sys, /run and /dev, which would describe its builder."""

    def hides(self, resolved: str) -> bool:
        return resolved.split("/")[1] in ("proc", "sys", "run", "dev")

    def resolve(self, path: str) -> str:
        return Tree.resolve(self, path)

    def real(self, path: str) -> str:
        return self.prefix + self.resolve(path)

    def _path(self, resolved: str) -> str:
        return "" if self.hides(resolved) else super()._path(resolved)  # no file has that name
