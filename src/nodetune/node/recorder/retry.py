"""When to try again to open a perf event."""

from __future__ import annotations

import math
import time

# Opening the first event of a kind interrupts every CPU, so it soon becomes rare.
_FIRST_WAIT_S, _LONGEST_WAIT_S = 1, 300


class Retry:
    def __init__(self) -> None:
        self._at_s, self._wait_s = -math.inf, _FIRST_WAIT_S

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._at_s

    def note_failure(self) -> None:
        self._at_s = time.monotonic() + self._wait_s
        self._wait_s = min(2 * self._wait_s, _LONGEST_WAIT_S)
