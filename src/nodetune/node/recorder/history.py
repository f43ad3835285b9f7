"""The recorder's SQLite file: slices of episodes, and the times that were recorded."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nodetune.attribution import Culprit
from nodetune.attribution.episodes import SLICE_S, Episode, GpuUse, join
from nodetune.errors import LaterFormat, NodetuneError
from nodetune.model import paths

if TYPE_CHECKING:
    import sqlite3

VERSION = 1
KEPT_S = 7 * 86400
# A damaged file is kept beside it, and the two with a journal stay under 64 MB.
MOST_BYTES = 28_000_000
NODE = ""  # in place of a pod's name: the recorder itself ran
_EXPIRED_AT_ONCE = 2000
_SCHEMA = f"""
BEGIN;
CREATE TABLE slices (
    start_s REAL, pod TEXT, end_s REAL, tier TEXT, cause TEXT, lost_s REAL, from_counters_s REAL,
    culprits TEXT, gpu_during REAL, gpu_before REAL, PRIMARY KEY (start_s, pod)
) WITHOUT ROWID;
CREATE TABLE covered (pod TEXT, start_s REAL, end_s REAL, PRIMARY KEY (pod, start_s)) WITHOUT ROWID;
CREATE TABLE dropped (until_s REAL);
INSERT INTO dropped VALUES (0);
PRAGMA user_version = {VERSION};
COMMIT;
"""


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

    def save(self, slices: Iterable[Episode], spans: Iterable[Span], now_s: float) -> None:
        """Add or replace rows, all or none, and drop what is too old or does not fit."""
        os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
        with self._opened() as database:
            if not _version(database):
                database.executescript(_SCHEMA)
            with database:
                database.executemany(
                    "REPLACE INTO slices VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", map(_row, slices)
                )
                rows = ((span.pod, span.start_s, span.end_s) for span in spans)
                database.executemany("REPLACE INTO covered VALUES (?, ?, ?)", rows)
                _expire(database, now_s)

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
            return episodes, [Span(*row) for row in rows if row[1] < row[2]]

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


def _expire(database: sqlite3.Connection, now_s: float) -> None:
    def number(query: str, *values: float) -> float:
        return float(database.execute(query, values).fetchone()[0] or 0)

    def drop_before(until_s: float) -> None:
        # The time of a dropped slice must not read as quiet.
        last_s = number("SELECT max(end_s) FROM slices WHERE start_s < ?", until_s)
        database.execute("UPDATE dropped SET until_s = ?1 WHERE until_s < ?1", (last_s,))
        database.execute("DELETE FROM slices WHERE start_s < ?", (until_s,))
        database.execute("DELETE FROM covered WHERE end_s < ?", (until_s,))

    drop_before(now_s - KEPT_S)
    most_pages = MOST_BYTES / number("PRAGMA page_size")
    oldest = "SELECT max(s) FROM (SELECT start_s AS s FROM slices ORDER BY start_s LIMIT ?)"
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
    )


def _slice(start_s: float, pod: str, end_s: float, tier: str, cause: str, *rest: Any) -> Episode:
    lost_s, from_counters_s, listed, *gpu = rest
    culprits = {Culprit(*culprit): seconds for *culprit, seconds in json.loads(listed)}
    use = None if gpu[0] is None else GpuUse(*gpu)
    return Episode(pod, tier, cause, start_s, end_s, lost_s, from_counters_s, culprits, use)
