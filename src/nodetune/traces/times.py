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
_DAY_S, _EPOCH_S = 86400, (1e9, 1e10)


def find(names: list[str]) -> int | None:
    matches = (at for wanted in _NAMES for at, n in enumerate(names) if re.fullmatch(wanted, n))
    return next(matches, None)


class Times:
    def __init__(self, table: Table, at: int) -> None:
        self._at, self._latest, self._date_at, self._divisor = at, -math.inf, None, 1.0
        name, seen = table.names[at], table.first.distinct(at)
        self._numeric = name == "time_s" or cells.is_number(seen[0])
        self.clock: episodes.Clock | None = None  # seconds, from 1970 or from any origin
        if self._numeric and name != "time_s":
            start = table.first.numbers(at)[0]
            units = (unit for unit in (1e3, 1e6, 1e9) if _EPOCH_S[0] < start / unit < _EPOCH_S[1])
            self._divisor = next(units, 1e3 if name.endswith("_ms") else 1)
        elif not self._numeric:
            self.clock = episodes.UTC if cells.ZONE.search(seen[0]) else episodes.LOCAL
            if cells.TIME_OF_DAY.fullmatch(seen[0]) and "date" in table.names:
                self._date_at = table.names.index("date")
                seen = table.first.distinct(self._date_at)
            elif cells.TIME_OF_DAY.fullmatch(seen[0]):
                self.clock = episodes.TIME_OF_DAY
            self._day_first = cells.day_comes_first(seen)

    def read(self, batch: Batch) -> Array:
        if self._numeric:
            times = batch.numbers(self._at) / self._divisor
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
