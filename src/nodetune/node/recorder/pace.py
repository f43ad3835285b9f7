"""Spaces out readings, so that they keep to a share of one CPU however much there is to read.

Costs are counted and not timed. So a slow node is read as often as a fast one, at more cost.
"""

from __future__ import annotations

from typing import NamedTuple

# The CPU time of each part of a reading, as measured on the benchmarks' machine.
POD_S, THREAD_S, CGROUP_S, USAGE_S = 90e-6, 16e-6, 60e-6, 30e-6
SWITCH_S, VICTIM_S = 3e-6, 400e-6
# A quiet time this long pays for the first readings of an episode.
_SAVED_UP_S = 5


class Budget(NamedTuple):
    share_of_a_cpu: float
    longest_period_s: float


class Pace:
    def __init__(self, budget: Budget, now_s: float) -> None:
        self._budget = budget
        self.read_at = self.due_at = self._paid_until = now_s

    def note_reading(self, now_s: float, cost_s: float, shortest_period_s: float) -> None:
        paid_until = max(self._paid_until, now_s - _SAVED_UP_S)
        paid_until += cost_s / self._budget.share_of_a_cpu
        self._paid_until = min(paid_until, now_s + self._budget.longest_period_s)
        self.read_at, self.due_at = now_s, max(self._paid_until, now_s + shortest_period_s)
