"""Notices when the kubelet is failing to resize an idle pod.

An idle cgroup refuses a weight. systemd clears cpu.idle first from version 252, but an older one
does not, nor does the cgroupfs driver. The runtime hears nothing of a resize that fails there, so
the only sign is that cpu.weight keeps being opened for writing.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct

_IN_CLOSE_WRITE = 0x8
_EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie, and a name's length, always 0 here
# The kubelet tries again after 10 s or more. A daemon-reload writes once, or in a short burst.
_LEAST_GAP_S = 5
RETRY_WITHIN_S = 100
_LIBC = ctypes.CDLL(None)


class ResizeWatcher:
    def __init__(self, cgroup_root: str) -> None:
        self._root = cgroup_root
        self._inotify = -1
        self._watches: dict[str, int] = {}
        self._written_at: dict[str, float] = {}

    def blocked(self, idle: set[str], now: float) -> set[str]:
        """Watch these idle cgroups, and return those whose weight has been written repeatedly."""
        self._watch_only(idle)
        found = set()
        for cgroup in self._written():
            gap = now - self._written_at.get(cgroup, float("-inf"))
            if gap > RETRY_WITHIN_S:
                self._written_at[cgroup] = now
            elif gap >= _LEAST_GAP_S:
                found.add(cgroup)
        return found

    def _watch_only(self, cgroups: set[str]) -> None:
        """Watch exactly these cgroups. A watch that fails, as at the limit, is retried later."""
        if cgroups and self._inotify < 0:
            self._inotify = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        for cgroup in self._watches.keys() - cgroups:
            _LIBC.inotify_rm_watch(self._inotify, self._watches.pop(cgroup))
            self._written_at.pop(cgroup, None)
        for cgroup in cgroups - self._watches.keys():
            path = os.fsencode(f"{self._root}/{cgroup}/cpu.weight")
            if (watch := _LIBC.inotify_add_watch(self._inotify, path, _IN_CLOSE_WRITE)) >= 0:
                self._watches[cgroup] = watch

    def _written(self) -> list[str]:
        events = b""
        if self._inotify >= 0:
            with contextlib.suppress(BlockingIOError):
                events = os.read(self._inotify, 1 << 16)
        fired = {
            watch for watch, mask, _, _ in _EVENT.iter_unpack(events) if mask & _IN_CLOSE_WRITE
        }
        return [cgroup for cgroup, watch in self._watches.items() if watch in fired]
