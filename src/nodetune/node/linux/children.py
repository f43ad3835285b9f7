"""Prepares and ends forked processes that may get stuck in a driver."""

from __future__ import annotations

import contextlib
import os
import signal
import time

_PR_SET_PDEATHSIG = 1


def close_all_but(*kept: int) -> None:
    """In a child. Were it to hang, it must not keep a server's port, or an SSH session, open."""
    quiet = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(quiet, standard)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
        with contextlib.suppress(OSError):
            os.close(descriptor)


def die_with_parent() -> None:
    import ctypes  # a service that only reads NVML through a child is spared its memory

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def kill(pid: int, patience_s: float) -> bool:
    """Kill a child, and return whether it is gone in time. It may be stuck in the kernel."""
    os.kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + patience_s
    while not os.waitpid(pid, os.WNOHANG)[0]:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
