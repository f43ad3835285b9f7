"""Finds who ran while a thread waited, in each CPU's context switches."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodetune.node.recorder.attribution.causes import scaled


class Task(NamedTuple):
    pid: int
    tid: int


IDLE = Task(0, 0)


class Switch(NamedTuple):
    at_s: float
    left_tid: int
    preempted: bool  # the thread that left could have run on
    next_pid: int
    next_tid: int


class _Wait(NamedTuple):
    cpu: int
    start_s: float
    end_s: float


class Schedule:
    """What ran on some CPUs between two times. Each CPU's switches are given oldest first."""

    def __init__(self, cpus: Mapping[int, Sequence[Switch]], start_s: float, end_s: float) -> None:
        self._cpus, self.start_s, self.end_s = cpus, start_s, end_s
        self._times = {cpu: [switch.at_s for switch in cpus[cpu]] for cpu in cpus}

    @property
    def has_switches(self) -> bool:
        return bool(self._cpus)

    def ran_instead(self, waits: Mapping[int, float]) -> dict[Task, float]:
        """Divide each thread's wait among the tasks that ran meanwhile.

        Args:
            waits: the seconds that each thread waited in this schedule's time, by its id.

        Returns:
            Seconds by task. What no task explains goes to `IDLE`.
        """
        events: dict[int, list[tuple[float, int, int]]] = {tid: [] for tid in waits}
        for cpu, switches in self._cpus.items():
            for index, switch in enumerate(switches):
                for tid in (switch.left_tid, switch.next_tid):
                    if tid in events:
                        events[tid].append((switch.at_s, cpu, index))
        total: dict[Task, float] = defaultdict(float)
        for tid, waited_s in waits.items():
            preemptions, sleeps = self._time_off_cpu(tid, sorted(events[tid]))
            found = self._tasks_during(preemptions)
            left_s = waited_s - sum(found.values())
            if left_s < 0:
                found = scaled(found, waited_s)
            elif sleeps:
                # No record says when a thread woke, so each wake-up gets an equal part.
                each_s = left_s / len(sleeps)
                woken = [w._replace(start_s=max(w.start_s, w.end_s - each_s)) for w in sleeps]
                for task, seconds in self._tasks_during(woken).items():
                    found[task] += seconds
            for task, seconds in found.items():
                total[task] += seconds
            total[IDLE] += max(0, waited_s - sum(found.values()))
        return total

    def _time_off_cpu(
        self, tid: int, events: list[tuple[float, int, int]]
    ) -> tuple[list[_Wait], list[_Wait]]:
        """Return the thread's preemptions, and those of its sleeps that ended on a busy CPU."""
        preemptions, sleeps = [], []
        left_at_s, preempted_on = self.start_s, None
        for at_s, cpu, index in events:
            switch = self._cpus[cpu][index]
            if switch.left_tid == tid:
                left_at_s, preempted_on = at_s, cpu if switch.preempted else None
            elif preempted_on is not None:
                preemptions.append(_Wait(preempted_on, left_at_s, at_s))
                preempted_on = None
            elif switch.left_tid != IDLE.tid and at_s > self.start_s:
                sleeps.append(_Wait(cpu, left_at_s, at_s))
        if preempted_on is not None:
            preemptions.append(_Wait(preempted_on, left_at_s, self.end_s))
        return preemptions, sleeps

    def _tasks_during(self, waits: list[_Wait]) -> dict[Task, float]:
        found: dict[Task, float] = defaultdict(float)
        for cpu, start_s, end_s in waits:
            switches, times = self._cpus[cpu], self._times[cpu]
            at_s = max(start_s, self.start_s, times[0])
            index = bisect_right(times, at_s)
            while at_s < end_s:
                until_s = min(end_s, times[index]) if index < len(times) else end_s
                switch = switches[index - 1]
                found[Task(switch.next_pid, switch.next_tid)] += until_s - at_s
                at_s, index = until_s, index + 1
        return found
