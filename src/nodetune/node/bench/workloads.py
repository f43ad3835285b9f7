"""What the critical pod does. Each returns one figure for a window of time."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from nodetune.node.probes.loops import timer_lateness

_WARM_UP_S = 0.2
_LOADERS, _PREFETCH = 2, 4


class Window(NamedTuple):
    seconds: float
    measuring: Callable[[], AbstractContextManager[None]]  # around the stretch that counts


class BenchWorkload(NamedTuple):
    unit: str
    run: Callable[[Window], float]


def feed(window: Window, load_s: float, step_s: float) -> float:
    """Return the steps per second of a timed stand-in for an accelerator that loaders feed."""
    slots, batches = os.pipe(), os.pipe()
    os.write(slots[1], bytes(_PREFETCH))
    for _ in range(_LOADERS):
        if os.fork() == 0:
            while os.read(slots[0], 1):
                _compute(load_s)
                os.write(batches[1], b".")
    busy_until = 0.0

    def steps_per_s(seconds: float) -> float:
        nonlocal busy_until
        started, steps = max(busy_until, time.monotonic()), 0
        while busy_until < started + seconds:
            os.read(batches[0], 1)
            os.write(slots[1], b".")
            busy_until = max(busy_until, time.monotonic()) + step_s
            steps += 1
            time.sleep(max(0.0, busy_until - 2 * step_s - time.monotonic()))
        return steps / (busy_until - started)

    steps_per_s(_WARM_UP_S)
    with window.measuring():
        return steps_per_s(window.seconds)


def wakeup(window: Window) -> float:
    timer_lateness(_for(_WARM_UP_S))
    with window.measuring():
        return timer_lateness(_for(window.seconds)).percentile(0.99)


def syscalls(window: Window) -> float:
    """Return the system calls per second on the last CPU, where nohz_full slows them."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    running, calls = _for(window.seconds), 0
    with window.measuring():
        while running():
            for _ in range(1000):
                os.getppid()
            calls += 1000
    return calls / window.seconds


def _for(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() < end


def _compute(cpu_seconds: float) -> None:
    end = time.thread_time() + cpu_seconds
    while time.thread_time() < end:
        sum(range(1000))


ALL = {
    # The critical pod requests 0.5 CPUs when Burstable. `feed` needs 1.3, and `fits-request` 0.3.
    "feed": BenchWorkload("steps/s", functools.partial(feed, load_s=0.013, step_s=0.01)),
    "wakeup": BenchWorkload("p99 µs", wakeup),
    "fits-request": BenchWorkload("steps/s", functools.partial(feed, load_s=0.006, step_s=0.02)),
    "accelerator-bound": BenchWorkload(
        "steps/s", functools.partial(feed, load_s=0.001, step_s=0.1)
    ),
    "syscalls": BenchWorkload("calls/s", syscalls),
}
