"""Finds a table's column of times, and reads it as seconds."""

import math
import re

import numpy as np

from nodetune.diagnosis import episodes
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
_SPREADSHEET_ORIGIN_S = -25569 * _DAY_S


def find(names: list[str]) -> int | None:
    matches = (at for wanted in _NAMES for at, n in enumerate(names) if re.fullmatch(wanted, n))
    return next(matches, None)


class Times:
    def __init__(self, table: Table, at: int) -> None:
        self._at, self._latest = at, -math.inf
        self.clock: episodes.Clock | None = None  # seconds, from 1970 or from any origin
        self._unit_s: float | None = None  # where times are numbers
        self._origin_s = 0
        self._date_at: int | None = None
        name, seen = table.names[at], table.first.distinct(at)
        if name == "time_s":
            self._unit_s = 1
        elif cells.is_number(seen[0]) and not cells.COMPACT.fullmatch(seen[0]):
            self._find_unit(name, np.unique(table.first.numbers(at)))
        else:
            self.clock = episodes.UTC if cells.ZONE.search(seen[0]) else episodes.LOCAL
            if cells.TIME_OF_DAY.fullmatch(seen[0]) and "date" in table.names:
                self._date_at = table.names.index("date")
                seen = table.first.distinct(self._date_at)
            elif cells.TIME_OF_DAY.fullmatch(seen[0]):
                self.clock = episodes.TIME_OF_DAY
            self._day_first = cells.day_comes_first(seen)

    def _find_unit(self, name: str, times: Array) -> None:
        since_1970 = (unit for unit in (1e-3, 1e-6, 1e-9) if 1e9 < times[0] * unit < 1e10)
        self._unit_s = next(since_1970, 1e-3 if name.endswith("_ms") else 1)
        # A spreadsheet counts days. Seconds of that size would not be so close together.
        if 36526 < times[0] < 73050 and len(times) > 1 and np.median(np.diff(times)) < 0.045:
            self._unit_s, self._origin_s, self.clock = _DAY_S, _SPREADSHEET_ORIGIN_S, episodes.LOCAL

    def read(self, batch: Batch) -> Array:
        if self._unit_s:
            times = np.round(batch.numbers(self._at) * self._unit_s + self._origin_s, 6)
        elif self._date_at is not None:
            times = batch.joined(self._date_at, self._at).moments(self._date_at, self._day_first)
        else:
            times = batch.moments(self._at, self._day_first)
        if not np.isfinite(times).all():
            raise batch.error(self._at, ~np.isfinite(times), "which is not a time")
        if self.clock is episodes.TIME_OF_DAY:
            start = self._latest if self._latest >= 0 else times[0]
            times = np.unwrap(np.append(start, times), period=_DAY_S)[1:]
            self._latest = times[-1]
        return times
