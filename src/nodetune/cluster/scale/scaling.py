"""Computes a workload's replicas from its GPU utilization."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

STEP_S = 15
UP_PERCENT, DOWN_PERCENT, _AIM_PERCENT = 70, 30, 50
_ROLLING_STEPS, _UP_STEPS, _DOWN_STEPS = 60 // STEP_S, 120 // STEP_S, 300 // STEP_S
STEPS = _ROLLING_STEPS + _DOWN_STEPS
# Utilization this far above what a rise did not lower is new load.
_NEW_LOAD_PERCENT = 10
# An overloaded GPU works this hard at least, and keeps this share of that after a rise.
_OVERLOADED_PERCENT, _KEPT_ACTIVITY = 60, 0.95
_MAY_BATCH = (
    "more replicas did not lower its utilization, and neither SM activity nor power shows that it "
    "is overloaded rather than batching; publish the server's queue"
)


class Load(NamedTuple):
    """One step: the sum of the ready replicas' utilization in percent, and their number."""

    total: float
    replicas: int
    activity: float = math.nan  # their mean, as in a Span


class Signal(NamedTuple):
    replicas: int
    reason: str


class LastRise:
    """Remembers the utilization that more replicas did not lower, until they are gone again.

    A batching server and an overloaded one both stay busy after a rise. The first then runs
    smaller batches, so its GPUs' activity falls. The second's does not.
    """

    def __init__(self) -> None:
        self._unlowered_percent: float | None = None
        self._activity_before = math.nan
        self._rose_from = 0
        self._recent = deque[Load](maxlen=_ROLLING_STEPS)
        self._before = self._now = Load(0, 0)
        self._steps_at_this_size = 0

    @property
    def unlowered_percent(self) -> float | None:
        """That utilization, unless the GPUs now work as hard as before the rise."""
        now = self._now.activity
        is_overloaded = now >= _OVERLOADED_PERCENT and now >= _KEPT_ACTIVITY * self._activity_before
        return None if is_overloaded else self._unlowered_percent

    def add(self, load: Load | None) -> None:
        """Take each step's load, once and in order."""
        if load is None:
            return
        self._recent.append(load)
        if sum(other.replicas == load.replicas for other in self._recent) < _ROLLING_STEPS:
            return
        if load.replicas != self._now.replicas:
            self._before, self._steps_at_this_size = self._now, 0
        totals, _, activities = zip(*self._recent, strict=True)
        self._now = Load(fmean(totals), load.replicas, fmean(activities))
        self._steps_at_this_size += 1
        if load.replicas <= self._rose_from:
            self._unlowered_percent, self._rose_from = None, 0
        # Later changes of utilization are the load's doing.
        if 0 < self._before.replicas < load.replicas and self._steps_at_this_size <= _UP_STEPS:
            self._judge(self._before, self._now)

    def _judge(self, before: Load, after: Load) -> None:
        was, is_now = before.total / before.replicas, after.total / after.replicas
        halfway = (was + before.total / after.replicas) / 2
        if was > UP_PERCENT and is_now > halfway:
            self._unlowered_percent, self._rose_from = is_now, self._rose_from or before.replicas
            self._activity_before = before.activity
        elif self._rose_from == before.replicas:
            self._unlowered_percent, self._rose_from = None, 0


def signal(
    loads: Sequence[Load | None],
    asked: int,
    ready: int,
    other_bottleneck: str | None = None,
    unlowered_percent: float | None = None,
) -> Signal:
    """Return the wanted replicas. `loads` end now, with None for an unmeasured step."""
    recent, long = _rolling(loads, _UP_STEPS), _rolling(loads, _DOWN_STEPS)
    if not (recent and asked):
        return Signal(asked, "there are too few samples")
    # Spread over the replicas asked for, load from before a scale-up cannot call for another.
    if all(fmean(load.total for load in mean) / asked > UP_PERCENT for mean in recent):
        if ready < asked:
            return Signal(asked, "replicas are still starting")
        if other_bottleneck:
            return Signal(asked, f"it is {other_bottleneck}, which more GPUs would not cure")
        total = fmean(load.total for load in recent[-1])
        if unlowered_percent and total / asked <= unlowered_percent + _NEW_LOAD_PERCENT:
            return Signal(asked, _MAY_BATCH)
        needed = math.ceil(total / _AIM_PERCENT)
        return Signal(needed, f"it has been over {UP_PERCENT}% for 2 minutes")
    if long and all(fmean(x.total / x.replicas for x in mean) < DOWN_PERCENT for mean in long):
        # By the peak, since a replica that a burst needs would take a cold start to get back.
        needed = max(1, math.ceil(max(load.total for mean in long for load in mean) / _AIM_PERCENT))
        if needed < asked:
            return Signal(needed, f"it has been under {DOWN_PERCENT}% for 5 minutes")
    return Signal(asked, "its use is within bounds")


def _rolling(loads: Sequence[Load | None], steps: int) -> list[list[Load]]:
    """Return the window of each rolling mean over that many steps, or [] if a load is missing."""
    known = [load for load in loads[-steps - _ROLLING_STEPS :] if load]
    if len(known) < steps + _ROLLING_STEPS:
        return []
    return [known[at : at + _ROLLING_STEPS] for at in range(steps + 1)]
