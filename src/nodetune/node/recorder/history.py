"""The recorder's SQLite file: slices of episodes, and the times that were recorded."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import TYPE_CHECKING, Any

from nodetune.model import paths
from nodetune.model.errors import LaterFormat, NodetuneError
from nodetune.node.recorder.attribution.causes import Culprit
from nodetune.node.recorder.attribution.episodes import SLICE_S, Episode, GpuUse, join

if TYPE_CHECKING:
    import sqlite3

# A damaged file is kept beside it, and the two with a journal stay under 64 MB.
MOST_BYTES = 28_000_000
NODE = ""  # in place of a pod's name: the recorder itself ran
_EXPIRED_AT_ONCE = 2000
# Each makes the next version of the format.
_UPGRADES = (
    """
CREATE TABLE slices (
    start_s REAL, pod TEXT, end_s REAL, tier TEXT, cause TEXT, lost_s REAL, from_counters_s REAL,
    culprits TEXT, gpu_during REAL, gpu_before REAL, PRIMARY KEY (start_s, pod)
) WITHOUT ROWID;
CREATE TABLE covered (pod TEXT, start_s REAL, end_s REAL, PRIMARY KEY (pod, start_s)) WITHOUT ROWID;
CREATE TABLE dropped (until_s REAL);
INSERT INTO dropped VALUES (0);
""",
    """
ALTER TABLE slices ADD COLUMN qos TEXT DEFAULT '';
ALTER TABLE slices ADD COLUMN has_whole_cpus INTEGER DEFAULT 0;
""",
)
VERSION = len(_UPGRADES)


class Damaged(NodetuneError):
    """The history is not a whole database."""


@dataclass
class Span:
    """A time in which a pod was followed."""

    pod: str
    start_s: float
    end_s: float


class History:
    def __init__(self, root: str = "") -> None:
        self._path = root + paths.HISTORY

    def save(self, slices: Iterable[Episode], spans: Iterable[Span]) -> None:
        """Add or replace rows, all or none, and drop the oldest if they do not all fit."""
        os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
        with self._opened() as database:
            if upgrades := "".join(_UPGRADES[_version(database) :]):
                database.executescript(f"BEGIN;{upgrades}PRAGMA user_version = {VERSION}; COMMIT;")
            with database:
                database.executemany(
                    "REPLACE INTO slices VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    map(_row, slices),
                )
                rows = ((span.pod, span.start_s, span.end_s) for span in spans)
                database.executemany("REPLACE INTO covered VALUES (?, ?, ?)", rows)
                _expire(database)

    def check(self) -> None:
        """Raise Damaged if any question would. A save meets only the pages that it changes."""
        if not os.path.exists(self._path):
            return
        with self._opened() as database:
            if not _version(database):
                return
            if (found := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise ValueError(" ".join(found.split()))
            # That does not look at what the rows hold.
            for row in database.execute("SELECT * FROM slices"):
                _slice(*row)
            for row in database.execute("SELECT * FROM covered"):
                _span(*row)

    def move_aside(self) -> None:
        os.replace(self._path, f"{self._path}.damaged")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._path}-journal")

    def read(
        self, start_s: float, end_s: float, pod: str | None
    ) -> tuple[list[Episode], list[Span]]:
        """Return a time's episodes, and when the pod or the node was recorded."""
        if not os.path.exists(self._path):
            return [], []
        with self._opened() as database:
            if not _version(database):
                return [], []
            database.execute("BEGIN")
            rows = database.execute(
                "SELECT * FROM slices WHERE start_s BETWEEN ? AND ? AND end_s > ? "
                "AND pod = coalesce(?, pod) ORDER BY start_s",
                (start_s - 2 * SLICE_S, end_s, start_s, pod),
            )
            episodes = list(join(_slice(*row) for row in rows))
            rows = database.execute(
                "SELECT pod, max(start_s, until_s, ?), min(end_s, ?) FROM covered, dropped "
                "WHERE pod = ? ORDER BY start_s",
                (start_s, end_s, pod or NODE),
            )
            return episodes, [span for span in starmap(_span, rows) if span.start_s < span.end_s]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            import sqlite3
        except ImportError:
            raise NodetuneError(
                "this node's Python has no sqlite3, so it keeps no history",
                hint="install the distribution's whole python3 package",
            ) from None
        try:
            with contextlib.closing(sqlite3.connect(self._path, timeout=10)) as database:
                database.text_factory = bytes.decode  # by default its error is an OperationalError
                yield database
        except sqlite3.OperationalError as error:
            raise NodetuneError(f"cannot use {paths.HISTORY}: {error}") from None
        except (sqlite3.DatabaseError, ValueError, TypeError) as error:
            raise Damaged(f"{paths.HISTORY} is damaged: {error}") from None


def _version(database: sqlite3.Connection) -> int:
    version = int(database.execute("PRAGMA user_version").fetchone()[0])
    if version > VERSION:
        raise LaterFormat(
            f"{paths.HISTORY} has format version {version}, and this release reads {VERSION}",
            hint="upgrade nodetune",
        )
    return version


def _expire(database: sqlite3.Connection) -> None:
    """Only the size decides, since a clock that was wrong for one save would erase it all."""

    def number(query: str, *values: float) -> float:
        return float(database.execute(query, values).fetchone()[0] or 0)

    def drop_before(until_s: float) -> None:
        # The time of a dropped slice must not read as quiet.
        last_s = number("SELECT max(end_s) FROM slices WHERE start_s < ?", until_s)
        database.execute("UPDATE dropped SET until_s = ?1 WHERE until_s < ?1", (last_s,))
        database.execute("DELETE FROM slices WHERE start_s < ?", (until_s,))
        database.execute("DELETE FROM covered WHERE end_s < ?", (until_s,))

    most_pages = MOST_BYTES / number("PRAGMA page_size")
    oldest = (
        "SELECT max(s) FROM (SELECT start_s AS s FROM slices UNION ALL SELECT end_s FROM covered "
        "ORDER BY s LIMIT ?)"
    )
    while number("PRAGMA page_count") - number("PRAGMA freelist_count") > most_pages:
        if not (until_s := number(oldest, _EXPIRED_AT_ONCE)):
            break
        drop_before(until_s + 1)


def _row(held: Episode) -> tuple[object, ...]:
    culprits = [[*culprit, round(seconds, 3)] for culprit, seconds in held.main_culprits]
    return (
        *(held.start_s, held.pod, held.end_s, held.tier, held.cause),
        *(held.lost_s, held.from_counters_s, json.dumps(culprits, separators=(",", ":"))),
        *(held.gpu or (None, None)),
        *(held.qos, held.has_whole_cpus),
    )


def _slice(start_s: float, pod: str, end_s: float, tier: str, cause: str, *rest: Any) -> Episode:
    """Raise ValueError or TypeError for a damaged row. One of version 1 ends before `qos`."""
    lost_s, from_counters_s, listed, gpu_during, gpu_before, *resources = rest
    figures = float(start_s), float(end_s), float(lost_s), float(from_counters_s)
    culprits = {Culprit(*culprit): float(seconds) for *culprit, seconds in json.loads(listed)}
    use = None if gpu_during is None else GpuUse(gpu_during, gpu_before)
    return Episode(pod, tier, cause, *figures, culprits, use, *resources)


def _span(pod: str, start_s: float, end_s: float) -> Span:
    return Span(pod, float(start_s), float(end_s))
