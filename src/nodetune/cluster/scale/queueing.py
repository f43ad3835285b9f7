"""Computes a batching server's replicas from its queue, since its GPU is busy at any load."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

from nodetune.cluster.scale.scaling import Signal

PERIOD_S, WAIT_S = 5, 10
_RISE_S, _RECENT_S, _FALL_S, _KEPT_S, _CAPACITY_KEPT_S = 60, 300, 900, 3600, 86400
_LATE_SHARE, _FULLEST, _MARGIN_TO_FALL = 0.05, 0.8, 0.9
_FEWEST_BACKLOGS, _MOST_REPLICAS = 3, 10_000


class Queue(NamedTuple):
    """One replica's requests at one moment."""

    time_s: float
    waiting: float
    running: float
    finished: float | None  # since it started


class _Round(NamedTuple):
    """The whole workload, between two readings."""

    end_s: float
    seconds: float
    arrived: float
    waiting: float
    running: float
    replicas: int
    complete: bool  # every ready replica answered


class _Backlog(NamedTuple):
    """A stretch in which one replica always had requests waiting, and finished some."""

    end_s: float
    seconds: float
    finished: float


class QueueHistory:
    """A workload's recent arrivals, and what one replica finishes when it has a backlog."""

    def __init__(self) -> None:
        self._last: dict[str, Queue] = {}
        self._rounds = deque[_Round]()
        self._backlogs = deque[_Backlog](maxlen=200)
        self._unfinished_s: dict[str, float] = {}  # how long each has had a backlog in vain
        self._now_s = self._end_s = -math.inf
        self._counted = False

    def add(self, now_s: float, queues: Mapping[str, Queue | None]) -> None:
        """Take a reading of each ready replica, with None for one that did not answer."""
        self._now_s = now_s
        known = {name: queue for name, queue in queues.items() if queue}
        arrived = sum(self._arrived(name, queue) for name, queue in known.items())
        self._unfinished_s = {name: s for name, s in self._unfinished_s.items() if name in queues}
        self._last = {name: was for name, was in self._last.items() if name in queues} | known
        if known:
            self._counted = all(queue.finished is not None for queue in known.values())
            waiting, running = (
                sum(getattr(q, n) for q in known.values()) for n in Queue._fields[1:3]
            )
            seconds = min(now_s - self._end_s, _RISE_S) if self._rounds else PERIOD_S
            complete = len(known) == len(queues)
            self._rounds.append(
                _Round(now_s, seconds, max(0, arrived), waiting, running, len(known), complete)
            )
            self._end_s = now_s
        while self._rounds and self._rounds[0].end_s < now_s - _KEPT_S:
            self._rounds.popleft()
        while self._backlogs and self._backlogs[0].end_s < now_s - _CAPACITY_KEPT_S:
            self._backlogs.popleft()

    @property
    def offered(self) -> bool:
        return bool(self._rounds) and self._now_s - self._end_s < _FALL_S

    def signal(self, now_s: float, asked: int, wait_s: float = WAIT_S) -> Signal:
        """Return the fewest replicas that would keep 95% of recent waits under `wait_s`."""
        rounds = list(self._rounds)
        seen_s = rounds[-1].end_s - rounds[0].end_s if rounds else 0
        if not asked or seen_s < _RISE_S or now_s - rounds[-1].end_s > _RISE_S:
            return Signal(asked, "there are too few readings of its queue")
        if len(self._backlogs) >= _FEWEST_BACKLOGS:
            capacity = _capacity(list(self._backlogs))
            wanted = self._by_capacity(rounds, capacity, asked, wait_s, seen_s)
        else:
            wanted = self._by_concurrency(rounds, asked, seen_s)
        if wanted.replicas < asked and not all(r.complete for r in _since(rounds, _RISE_S)):
            return Signal(asked, "a replica's queue is unmeasured")
        return wanted

    def _arrived(self, name: str, after: Queue) -> float:
        """Return a replica's arrivals since its last reading, and note any backlog."""
        before, earlier_s = self._last.get(name), self._unfinished_s.pop(name, 0)
        if not before or before.finished is None or after.finished is None:
            return 0
        finished, seconds = after.finished - before.finished, after.time_s - before.time_s
        if finished < 0 or seconds <= 0:  # the server restarted
            return 0
        # Under a second's worth is no backlog: a server holds some requests back to batch them.
        if min(before.waiting, after.waiting) > finished / seconds:
            if finished:
                self._backlogs.append(_Backlog(after.time_s, earlier_s + seconds, finished))
            else:
                self._unfinished_s[name] = earlier_s + seconds
        return finished + after.waiting + after.running - before.waiting - before.running

    def _by_capacity(
        self, rounds: Sequence[_Round], capacity: float, asked: int, wait_s: float, seen_s: float
    ) -> Signal:
        rate = f"a replica finishes {capacity:.3g} requests a second"
        # A short history would overrate its bursts, so a rise has a whole hour's allowance.
        if (needed := _needed(rounds, capacity, wait_s, _KEPT_S / seen_s)) > asked:
            return Signal(needed, f"its requests would wait over {wait_s:g} s, as {rate}")
        needed = _needed(rounds, _MARGIN_TO_FALL * capacity, wait_s)
        if needed < asked and seen_s >= _FALL_S:
            return Signal(needed, f"fewer would have been enough, as {rate}")
        return Signal(asked, "its queue is within bounds")

    def _by_concurrency(self, rounds: Sequence[_Round], asked: int, seen_s: float) -> Signal:
        """Judge a workload whose capacity has not been seen."""
        recent = _since(rounds, _RISE_S)
        if not self._counted and all(r.waiting >= r.replicas and r.running for r in recent):
            # Capped, since a backlog keeps growing until the new replicas are ready.
            needed = min(r.replicas * min(2, 1 + r.waiting / r.running) for r in recent)
            if recent[-1].replicas >= asked < round(needed):
                return Signal(round(needed), "requests have been waiting for a minute")
        quiet = _since(rounds, _RECENT_S)
        no_queue = fmean(r.waiting for r in quiet) < _LATE_SHARE * asked
        if asked > 1 and seen_s >= _FALL_S and no_queue and {r.replicas for r in quiet} == {asked}:
            unused = not any(r.arrived or r.running for r in _since(rounds, _FALL_S))
            return Signal(1 if unused else 3 * asked // 4, "it has had no queue for 5 minutes")
        return Signal(asked, "its queue is within bounds")


def _capacity(backlogs: Sequence[_Backlog]) -> float:
    """Return the requests that a replica finishes in a second. A stall counts for little."""
    longest_s = 4 * median(found.seconds for found in backlogs)
    seconds = sum(min(found.seconds, longest_s) for found in backlogs)
    return sum(found.finished for found in backlogs) / seconds


def _since(rounds: Sequence[_Round], seconds: float) -> list[_Round]:
    return [found for found in rounds if found.end_s > rounds[-1].end_s - seconds]


def _needed(rounds: Sequence[_Round], capacity: float, wait_s: float, allowance: float = 1) -> int:
    """Return the fewest replicas that would do. `allowance` multiplies the hour's late share."""
    recent = _since(rounds, _RECENT_S)
    load = sum(r.arrived for r in recent) / sum(r.seconds for r in recent)
    # The hour keeps one burst, over before a replica could start, from setting the size.
    # The quarter of an hour lets it fall once the load has.
    for_bursts = min(
        _smallest_pool(rounds, capacity, wait_s, allowance * _LATE_SHARE),
        _smallest_pool(_since(rounds, _FALL_S), capacity, wait_s, _LATE_SHARE),
    )
    return max(for_bursts, min(_MOST_REPLICAS, math.ceil(load / (_FULLEST * capacity))))


def _smallest_pool(
    rounds: Sequence[_Round], capacity: float, wait_s: float, late_share: float
) -> int:
    """Replay the arrivals against pools of each size, and return the smallest that is enough."""
    allowed = late_share * sum(r.arrived for r in rounds)

    def enough(replicas: int) -> bool:
        rate, backlog, late = replicas * capacity, 0.0, 0.0
        for found in rounds:
            backlog = max(0, backlog + found.arrived - rate * found.seconds)
            late += min(found.arrived, max(0, backlog - rate * wait_s))
        return late <= allowed

    # Most pools are small, so doubling finds a bound in fewer replays than halving the limit.
    bound = 1
    while bound < _MOST_REPLICAS and not enough(bound):
        bound *= 2
    sizes = range(bound // 2 + 1, min(bound, _MOST_REPLICAS))
    return sizes.start + bisect_left(sizes, True, key=enough)
