"""Perf events that write into a ring which overwrites itself, and is read only when needed."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import struct
import time
from typing import NamedTuple

_SYSCALL = {"x86_64": 298, "aarch64": 241}
SOFTWARE, TRACEPOINT, DUMMY = 1, 2, 9
SAMPLE_TID, SAMPLE_TIME, SAMPLE_ID = 1 << 1, 1 << 2, 1 << 6
# The bits of perf_event_attr. Its `freq` is never set, since that keeps the tick running.
COMM, TASK, SAMPLE_ID_ALL, CONTEXT_SWITCH = 1 << 9, 1 << 13, 1 << 18, 1 << 26
_WATERMARK, _USE_CLOCKID, _WRITE_BACKWARD = 1 << 14, 1 << 25, 1 << 27
_ATTRIBUTES = struct.Struct("=IIQQQ8xQI40xi")
_NEVER_WAKE = 0xFFFFFFFF
_FD_CLOEXEC = 8
_IOC_SET_OUTPUT, _IOC_ID = 0x2405, 0x80082407
_HEAD, _HEAD_OFFSET = struct.Struct("=q"), 1024


class Event(NamedTuple):
    type: int
    config: int
    sample_type: int = 0
    flags: int = 0
    period: int = 0


class Ring:
    """One CPU's latest records of some events. Opening raises OSError where that is not allowed."""

    def __init__(self, cpu: int, size: int, *events: Event) -> None:
        """`size` is in bytes, and a power of two."""
        self.size = max(size, mmap.PAGESIZE)
        self._descriptors: list[int] = []
        self._map: mmap.mmap | None = None
        try:
            for event in events:
                self._descriptors.append(_open(event, cpu))
            first, *others = self._descriptors
            self._map = _map(first, mmap.PAGESIZE + self.size)
            for other in others:
                fcntl.ioctl(other, _IOC_SET_OUTPUT, first)
        except OSError:
            self.close()
            raise

    @property
    def event_ids(self) -> list[int]:
        """What `SAMPLE_ID` holds for each of the events."""
        return [
            struct.unpack("=Q", fcntl.ioctl(d, _IOC_ID, bytes(8)))[0] for d in self._descriptors
        ]

    def newest(self, most: int) -> bytes:
        """Return up to `most` bytes of records, the newest first. The last one may be cut short."""
        assert self._map is not None
        # It is written backwards from 0, so the head is minus the number of bytes ever written.
        written = -_HEAD.unpack_from(self._map, _HEAD_OFFSET)[0]
        length, start = min(written, most, self.size), mmap.PAGESIZE + -written % self.size
        data = self._map[start : start + length]
        data += self._map[mmap.PAGESIZE : mmap.PAGESIZE + length - len(data)]
        meanwhile = -_HEAD.unpack_from(self._map, _HEAD_OFFSET)[0] - written
        return data[: max(0, self.size - meanwhile)]

    def close(self) -> None:
        if self._map:
            self._map.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


def whole_records(data: bytes, layout: struct.Struct) -> bytes:
    return data[: len(data) - len(data) % layout.size]


def _map(descriptor: int, size: int) -> mmap.mmap:
    try:
        # Without write access the kernel keeps no tail, and overwrites the oldest records.
        return mmap.mmap(descriptor, size, prot=mmap.PROT_READ)
    except PermissionError as error:
        raise OSError(error.errno, "their rings are over the limit of locked memory") from None


def _open(event: Event, cpu: int) -> int:
    if (number := _SYSCALL.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    flags = event.flags | _WATERMARK | _USE_CLOCKID | _WRITE_BACKWARD
    attributes = _ATTRIBUTES.pack(
        *(event.type, _ATTRIBUTES.size, event.config, event.period, event.sample_type),
        *(flags, _NEVER_WAKE, time.CLOCK_MONOTONIC),
    )
    any_process = no_group = ctypes.c_long(-1)
    descriptor = ctypes.CDLL(None, use_errno=True).syscall(
        ctypes.c_long(number),
        ctypes.create_string_buffer(attributes),
        *(any_process, ctypes.c_long(cpu), no_group, ctypes.c_long(_FD_CLOEXEC)),
    )
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)
