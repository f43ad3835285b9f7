"""Writes a command's files, whole or not at all, and never over its inputs."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from nodetune.model.errors import InputError, failing_as
from nodetune.node.linux import files


def require_apart(output: Path | None, others: Iterable[Path]) -> None:
    """Refuse an output that is one of these files, under any name."""
    for other in others:
        if output and _is_same_file(output, other):
            raise InputError(
                f"{output} is the same file as {other}, which writing it would destroy",
                hint="write to another file",
            )


def save(path: Path, content: bytes) -> None:
    with replacing(path) as new:
        new.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield where to write an output. It gets its name only once it is whole."""
    with failing_as(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        target = os.path.realpath(path)
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if path.exists() and not _can_be_replaced(path, target):
            yield path
            return
        os.umask(umask := os.umask(0o077))
        with files.replacing(target, 0o666 & ~umask) as new:
            yield Path(new)


def _can_be_replaced(path: Path, target: str) -> bool:
    """Not a pipe, a terminal, an open descriptor, a mounted file or another user's."""
    if not path.is_file() or str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return False
    is_ours = os.geteuid() in (0, path.stat().st_uid)
    return is_ours and os.access(os.path.dirname(target), os.W_OK) and not os.path.ismount(target)


def _is_same_file(one: Path, other: Path) -> bool:
    try:
        # A terminal or /dev/null can take any number of outputs.
        return one.samefile(other) and one.is_file()
    except OSError:  # it is yet to be written
        return os.path.realpath(one) == os.path.realpath(other)
