"""Every CPU's latest context switches, and the names and parents of new processes."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterable

from nodetune.node.pods.cgroups import online_cpus
from nodetune.node.recorder import perf
from nodetune.node.recorder.attribution.switches import Schedule, Switch
from nodetune.node.recorder.retry import Retry

_SWITCHES = perf.Event(
    perf.SOFTWARE,
    perf.DUMMY,
    perf.SAMPLE_TID | perf.SAMPLE_TIME,
    perf.CONTEXT_SWITCH | perf.SAMPLE_ID_ALL,
)
_BIRTHS = perf.Event(
    perf.SOFTWARE, perf.DUMMY, perf.SAMPLE_TIME, perf.COMM | perf.TASK | perf.SAMPLE_ID_ALL
)
# The header's flags, the other task, this thread, and the time.
_SWITCH = struct.Struct("=4xH2xii4xiQ")
_SWITCH_OUT, _PREEMPTED = 1 << 13, 1 << 14
_HEADER, _ID = struct.Struct("=I2xH"), struct.Struct("=i")
_RECORD_COMM, _RECORD_FORK = 3, 7
_TIME = struct.Struct("=Q")  # ends each of those records
_LONGEST_BIRTH = 40
_ALL_RINGS, _LARGEST_RING, _SMALLEST_RING, _BIRTHS_RING = 4 << 20, 64 << 10, 8 << 10, 8 << 10
_ALL_SEARCHED, _LEAST_READ = 128 << 10, 1 << 10


class Switches:
    """Holds the log from when it is wanted and can be opened."""

    def __init__(self) -> None:
        self.log: SwitchLog | None = None
        self.error: str | None = None
        self._retry = Retry()

    def open(self) -> None:
        if self.log or not self._retry.is_due:
            return
        try:
            self.log, self.error = SwitchLog(list(online_cpus())), None
        except OSError as error:
            self.error = error.strerror
            self._retry.note_failure()

    def close(self) -> None:
        if self.log:
            self.log.close()


class SwitchLog:
    def __init__(self, cpus: Collection[int]) -> None:
        """Raises OSError where perf events are not allowed."""
        size = _LARGEST_RING
        while size > _SMALLEST_RING and size * len(cpus) > _ALL_RINGS:
            size //= 2
        self._switches: dict[int, perf.Ring] = {}
        self._births: list[perf.Ring] = []
        try:
            for cpu in cpus:
                self._switches[cpu] = perf.Ring(cpu, size, _SWITCHES)
                self._births.append(perf.Ring(cpu, _BIRTHS_RING, _BIRTHS))
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        for ring in (*self._switches.values(), *self._births):
            ring.close()

    def schedule(
        self, threads: Iterable[int], cpus: Iterable[int], span: tuple[float, float], most: int
    ) -> Schedule:
        """Return what ran on those of the CPUs that the threads were on.

        About `most` switches are read. Where there were more, the schedule starts later than
        `span`, which is in monotonic seconds.
        """
        ids = [_ID.pack(thread) for thread in threads]
        start_s, end_s = span
        # The kernel writes one record as a task leaves, and one as the next arrives.
        budget = 2 * most * _SWITCH.size
        rings = {cpu: self._switches[cpu] for cpu in cpus if cpu in self._switches}
        searched = max(_ALL_SEARCHED // max(1, len(rings)), _LEAST_READ)
        latest = {cpu: ring.newest(searched) for cpu, ring in rings.items()}
        visited = [cpu for cpu, data in latest.items() if any(tid in data for tid in ids)]
        found = {}
        for cpu in visited:
            share = min(rings[cpu].size, max(budget // len(visited), _LEAST_READ))
            data = rings[cpu].newest(share)
            switches = _parse(data, span[0])
            if switches and len(data) >= share:
                start_s = max(start_s, switches[0].at_s)
            if switches:
                found[cpu] = switches
        return Schedule(found, min(start_s, end_s), end_s)

    def births(self) -> Births:
        return Births(b"".join(ring.newest(ring.size) for ring in self._births))


class Births:
    """The records of recent forks and renames, which outlast their processes."""

    def __init__(self, records: bytes) -> None:
        self._records = records

    def name(self, pid: int) -> str:
        body = self._find(_RECORD_COMM, _ID.pack(pid) * 2)
        return body[2 * _ID.size :].partition(b"\0")[0].decode(errors="replace")

    def parent(self, pid: int) -> int:
        """Return 0 where it is not known."""
        body = self._find(_RECORD_FORK, _ID.pack(pid))
        return int(_ID.unpack_from(body, _ID.size)[0]) if body else 0

    def _find(self, kind: int, start: bytes) -> bytes:
        """Return the latest such record's body. Searching is far cheaper than parsing them all."""
        at, bodies = _HEADER.size - 1, []
        while (at := self._records.find(start, at + 1)) > 0:
            found, size = _HEADER.unpack_from(self._records, at - _HEADER.size)
            body = self._records[at : at + size - _HEADER.size]
            # A process's threads have fork records too, with itself as their parent.
            is_thread = kind == _RECORD_FORK and body.startswith(start * 2)
            if found == kind and size <= _LONGEST_BIRTH and len(body) > 16 and not is_thread:
                bodies.append(body)
        # A process can take each of its names on another CPU.
        return max(bodies, key=lambda body: _TIME.unpack(body[-_TIME.size :]), default=b"")


def _parse(data: bytes, since_s: float) -> list[Switch]:
    """Return the switches since a time and the one before, oldest first."""
    switches = []
    for flags, pid, tid, own_tid, at_ns in _SWITCH.iter_unpack(perf.whole_records(data, _SWITCH)):
        if flags & _SWITCH_OUT:
            switches.append(Switch(at_ns / 1e9, own_tid, flags & _PREEMPTED != 0, pid, tid))
            if at_ns / 1e9 < since_s:
                break
    return switches[::-1]
