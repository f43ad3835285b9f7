"""File writes that leave either the old content or the new, even across a power cut."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import signal
from collections.abc import Iterator

_EXT4_IOC_CHECKPOINT = 0x4004662B
_FIFREEZE, _FITHAW = 0xC0045877, 0xC0045878


@contextlib.contextmanager
def replacing(path: str, mode: int = 0o644) -> Iterator[str]:
    """Yield a temporary path to fill, which then replaces `path` unless the block fails.

    A file that exists keeps its mode and its owner.
    """
    with _aside(path) as aside:
        yield aside
        with contextlib.suppress(FileNotFoundError):
            present, new = os.stat(path), os.stat(aside)
            mode = present.st_mode & 0o7777
            if (present.st_uid, present.st_gid) != (new.st_uid, new.st_gid):
                os.chown(aside, present.st_uid, present.st_gid)
        with contextlib.suppress(PermissionError):  # FAT has the modes that it was mounted with
            os.chmod(aside, mode)


@contextlib.contextmanager
def _aside(path: str) -> Iterator[str]:
    folder, name = os.path.split(path)
    # Hidden, and with an ending that no reader of drop-in folders accepts.
    aside = os.path.join(folder, f".{name}.nodetune-new")
    remove(aside)
    os.close(os.open(aside, os.O_CREAT | os.O_EXCL, 0o600))
    try:
        yield aside
        sync(aside)
        os.replace(aside, path)
        sync(folder)
    finally:
        remove(aside)


def write(path: str, content: bytes, mode: int = 0o644) -> None:
    with replacing(path, mode) as aside, open(aside, "wb") as file:
        file.write(content)


def write_private(path: str, content: bytes) -> None:
    """Write a file that is ours alone at every moment, whoever could read the one it replaces."""
    with _aside(path) as aside, open(aside, "wb") as file:
        file.write(content)


def read(path: str) -> str:
    """Return a file's text, or "" if it cannot be read, as when its process has ended."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def read_line(path: str) -> str:
    """Return the first 4 KiB of a file as `read` would, at half the cost."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096).decode(errors="replace")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def mount_of(folder: str) -> list[str]:
    """Return the device and file system type that hold a folder, or empty texts if unknown."""
    mounts = [line.split() for line in read("/proc/self/mounts").splitlines()]
    places = {place: [device, kind] for device, place, kind, *_ in mounts}
    place = os.path.realpath(folder)
    while place not in places and place != "/":
        place = os.path.dirname(place)
    return places.get(place, ["", ""])


def freeze_and_thaw(folder: str) -> None:
    """Make XFS write what is in its log to its place, which only a freeze or an unmount does."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # In a process of its own, so that whatever ends this run cannot leave it frozen.
        if not (child := os.fork()):
            os._exit(_freeze_and_thaw(descriptor))
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        os.close(descriptor)
    if code not in (0, errno.EBUSY):  # someone else has frozen it, which does as well
        raise OSError(code, f"flushing XFS's log failed: {os.strerror(code)}", folder)


def _freeze_and_thaw(descriptor: int) -> int:
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.setsid()
        fcntl.ioctl(descriptor, _FIFREEZE, 0)
        fcntl.ioctl(descriptor, _FITHAW, 0)
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def empty_journal(folder: str) -> None:
    """Checkpoint ext4's journal. Other file systems refuse the request."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.ioctl(descriptor, _EXT4_IOC_CHECKPOINT, bytes(4))
    finally:
        os.close(descriptor)


def write_setting(path: str, value: str) -> None:
    """Write a value to an existing file of the kernel's, in place and in one write."""
    with open(os.open(path, os.O_WRONLY | os.O_TRUNC), "wb", buffering=0) as file:
        file.write(f"{value}\n".encode())
