"""Times interrupt handlers on a few CPUs, while a pod there is being interrupted often.

Most kernels charge a handler's time to the thread that it interrupted, so no counter has it.
"""

from __future__ import annotations

import logging
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence

from nodetune.node.linux import files
from nodetune.node.recorder import perf
from nodetune.node.recorder.retry import Retry

_TRACEPOINTS = ("irq_handler_entry", "softirq_entry", "irq_handler_exit", "softirq_exit")
_FIELDS = perf.SAMPLE_TID | perf.SAMPLE_TIME | perf.SAMPLE_ID
# The record's size, the interrupted thread, the time, and the event.
_SAMPLE = struct.Struct("=6xH4xiQQ")
_MOST_CPUS, _RING, _MOST_BYTES = 8, 64 << 10, 64 << 10
# Turning a tracepoint on or off interrupts every CPU, so it is not done for each burst.
_LINGER_S = 300

log = logging.getLogger(__name__)


class InterruptTimer:
    def __init__(self, root: str = "") -> None:
        folder = f"{root}/sys/kernel/tracing/events/irq"
        ids = [files.read_line(f"{folder}/{name}/id").strip() for name in _TRACEPOINTS]
        known = map(int, ids) if all(ids) else ()
        self._events = [
            perf.Event(perf.TRACEPOINT, known_id, _FIELDS, period=1) for known_id in known
        ]
        self._rings: dict[int, perf.Ring] = {}
        self._wanted_at: dict[int, float] = {}
        self._span, self._retry = (0.0, 0.0), Retry()
        self._taken: dict[int, dict[int, float]] = {}

    def begin_reading(self, span: tuple[float, float]) -> None:
        """Set the monotonic times that `taken` is about."""
        self._span, self._taken = span, {}

    def taken(self, cpus: Iterable[int]) -> dict[int, dict[int, float]]:
        """Return the seconds that handlers took from each thread, on the CPUs that are timed."""
        timed = [cpu for cpu in cpus if cpu in self._rings]
        for cpu in timed:
            if cpu not in self._taken:
                self._taken[cpu] = _taken(self._rings[cpu], _MOST_BYTES // len(timed), *self._span)
        return {cpu: self._taken[cpu] for cpu in timed}

    def will_time(self, cpus: Iterable[int]) -> set[int]:
        """Return those of the CPUs that are not timed yet, and that there is room for."""
        has_room = self._events and self._retry.is_due and len(self._rings) < _MOST_CPUS
        return {cpu for cpu in cpus if has_room and cpu not in self._rings}

    def follow(self, cpus: Sequence[int]) -> None:
        """Time these CPUs from now on, as many as there is room for, starting with the first."""
        now_s = self._span[1]
        for cpu in cpus[:_MOST_CPUS]:
            self._wanted_at[cpu] = now_s
        recent = sorted(self._wanted_at, key=self._wanted_at.__getitem__)[-_MOST_CPUS:]
        kept = {cpu for cpu in recent if self._events and now_s - self._wanted_at[cpu] < _LINGER_S}
        try:
            for cpu in kept - self._rings.keys() if self._retry.is_due else ():
                self._rings[cpu] = perf.Ring(cpu, _RING, *self._events)
        except OSError as error:
            log.warning("interrupts cannot be timed: %s", error.strerror)
            self._retry.note_failure()
        for cpu in self._rings.keys() - kept:
            self._rings.pop(cpu).close()

    def close(self) -> None:
        while self._rings:
            self._rings.popitem()[1].close()


def _taken(ring: perf.Ring, most: int, start_s: float, end_s: float) -> dict[int, float]:
    data, entries = ring.newest(most), ring.event_ids[:2]
    taken: dict[int, float] = defaultdict(float)
    depth, exit_s, newest_s, at_s = 0, 0.0, 0.0, end_s
    # Backwards in time, so an exit opens a handler. Handlers nest.
    for size, tid, at_ns, event in _SAMPLE.iter_unpack(perf.whole_records(data, _SAMPLE)):
        if size != _SAMPLE.size:
            break
        at_s = at_ns / 1e9
        newest_s = newest_s or at_s
        if at_s < start_s:
            return taken
        if event not in entries:
            depth, exit_s = depth + 1, exit_s if depth else at_s
        elif depth and not (depth := depth - 1):
            taken[tid] += exit_s - at_s
    if len(data) < min(most, ring.size) - _SAMPLE.size or newest_s <= at_s:
        return taken
    # Only the end of the time was read, and it stands for the rest.
    factor = (end_s - start_s) / (max(end_s, newest_s) - at_s)
    return {tid: seconds * factor for tid, seconds in taken.items()}
