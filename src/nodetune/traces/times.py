"""Finds a table's column of times, and reads it as seconds."""

import math
import re

import numpy as np

from nodetune.node.gpu.diagnosis import episodes
from nodetune.traces import cells
from nodetune.traces.table import Array, Batch, Table

# The best first.
_NAMES = (
    "time_s",
    "(timestamp|time_stamp|date_?time|ts)(_.*)?",
    "(unix|epoch|wall|iso|utc|local)_?(time|timestamp|s|ms|ts).*|time(_.*)?",
    "date|elapsed(_time|_s|_sec|_seconds)?|seconds|t|t_s",
)
_DAY_S = 86400
_STRAY_S, _STRAY_STEPS = 3600, 1000
_SPREADSHEET_ORIGIN_S = -25569 * _DAY_S


def find(names: list[str]) -> int | None:
    matches = (at for wanted in _NAMES for at, n in enumerate(names) if re.fullmatch(wanted, n))
    return next(matches, None)


class Times:
    def __init__(self, table: Table, at: int) -> None:
        self._at, self._latest, self._is_a_log = at, -math.inf, bool(table.damage)
        self.clock: episodes.Clock | None = None  # seconds, from 1970 or from any origin
        self._unit_s: float | None = None  # where times are numbers
        self._origin_s = 0
        self._date_at: int | None = None
        name, seen = table.names[at], table.first.distinct(at)
        # Any one cell may be damaged.
        usual = sorted([seen[0], seen[len(seen) // 2], seen[-1]], key=len)[1]
        if name == "time_s":
            self._unit_s = 1
        elif cells.is_number(usual) and not cells.COMPACT.fullmatch(usual):
            self._find_unit(name, np.unique(table.first.numbers(at)))
        else:
            is_time_of_day = cells.TIME_OF_DAY.fullmatch(usual)
            if is_time_of_day and "date" in table.names:
                self._date_at = table.names.index("date")
                seen = table.first.distinct(self._date_at)
            self._day_first = cells.day_comes_first(seen)
            if is_time_of_day and self._date_at is None:
                self.clock = episodes.TIME_OF_DAY
            elif cells.has_a_zone(usual, self._day_first):
                self.clock = episodes.UTC
            else:
                self.clock = episodes.LOCAL

    def _find_unit(self, name: str, times: Array) -> None:
        times = times[~np.isnan(times)]
        usual = np.median(times) if len(times) else 0
        since_1970 = (unit for unit in (1e-3, 1e-6, 1e-9) if 1e9 < usual * unit < 1e10)
        self._unit_s = next(since_1970, 1e-3 if name.endswith("_ms") else 1)
        # A spreadsheet counts days. Seconds of that size would not be so close together.
        if 36526 < usual < 73050 and len(times) > 1 and np.median(np.diff(times)) < 0.045:
            self._unit_s, self._origin_s, self.clock = _DAY_S, _SPREADSHEET_ORIGIN_S, episodes.LOCAL

    def read(self, batch: Batch) -> Array:
        """Return the rows' times. One that is damaged is NaN."""
        if self._unit_s:
            times = np.round(batch.numbers(self._at) * self._unit_s + self._origin_s, 6)
        elif self._date_at is not None:
            times = batch.joined(self._date_at, self._at).moments(self._date_at, self._day_first)
        else:
            times = batch.moments(self._at, self._day_first)
        known = np.isfinite(times)
        batch.reject(self._at, ~known, "which is not a time")
        if self.clock is episodes.TIME_OF_DAY and known.any():
            start = self._latest if self._latest >= 0 else times[known][0]
            times[known] = np.unwrap(np.append(start, times[known]), period=_DAY_S)[1:]
            self._latest = times[known][-1]
        strays = np.zeros(len(times), bool)
        if self._is_a_log:
            strays[known] = _strays(times[known])
            batch.reject(self._at, strays, "which is far from the times around it")
        return np.where(known & ~strays, times, math.nan)


def _strays(times: Array) -> Array:
    """Find each time that lies far outside those of its two neighbours."""
    steps = np.abs(np.diff(times))
    if np.count_nonzero(steps) < 10:
        return np.zeros(len(times), bool)
    around = np.pad(times, 1, mode="reflect")
    low, high = np.minimum(around[:-2], around[2:]), np.maximum(around[:-2], around[2:])
    far_s = max(_STRAY_S, _STRAY_STEPS * np.median(steps[steps > 0]))
    return (times < low - far_s) | (times > high + far_s)  # type: ignore[no-any-return]
