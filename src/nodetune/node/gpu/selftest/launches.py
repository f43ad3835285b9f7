"""Measures how promptly the calling thread hands work to a GPU."""

from __future__ import annotations

import math
import time
from ctypes import c_uint64

from nodetune.node.gpu.selftest.results import FAIL, Launches, NotPassed
from nodetune.node.gpu.selftest.session import Session

# Fewer would make p99.9 the slowest launch.
_FEWEST_LAUNCHES, _WARM_UP_LAUNCHES = 2000, 100
# A step of an engine: short kernels, and then a wait for their result.
_KERNELS_IN_A_STEP, _KERNEL_NS = 32, 50_000


def measure(session: Session, seconds: float) -> Launches:
    """Spend half of the time on round trips, and half on the feed loop."""
    trips_us = sorted(round_trips_us(session, seconds / 2, _FEWEST_LAUNCHES))
    p50, p99, p999 = (
        round(trips_us[math.ceil(share * len(trips_us)) - 1], 1) for share in (0.5, 0.99, 0.999)
    )
    return Launches(p50, p99, p999, feed_percent(session, seconds / 2))


def round_trips_us(session: Session, seconds: float, fewest: int) -> list[float]:
    """Time a tiny kernel again and again, from its launch until the host knows of its end."""
    launch = session.kernel("count", session.counter, one_thread=True)
    for _ in range(_WARM_UP_LAUNCHES):
        launch()
        session.wait()
    trips: list[float] = []
    now = time.perf_counter()
    end = now + seconds
    while now < end or len(trips) < fewest:
        launch()
        session.wait()
        # One trip begins where the last ended, so that no time off the CPU goes uncounted.
        before, now = now, time.perf_counter()
        trips.append(1e6 * (now - before))
    launched = _WARM_UP_LAUNCHES + len(trips)
    if (ran := session.take_count()) != launched:
        raise NotPassed(FAIL, f"the driver reports success, but ran {ran} of {launched} kernels")
    return trips


def feed_percent(session: Session, seconds: float) -> float:
    """Return the share of the time in which the GPU worked, as its kernels timed themselves."""
    launch = session.kernel("work", session.counter, c_uint64(_KERNEL_NS), one_thread=True)
    started = now = time.perf_counter()
    while now < started + seconds:
        for _ in range(_KERNELS_IN_A_STEP):
            launch()
        session.wait()
        now = time.perf_counter()
    if not (worked_ns := session.take_count()):
        raise NotPassed(FAIL, "the driver reports success, but ran none of its kernels")
    return round(100 * worked_ns / 1e9 / (now - started), 1)
