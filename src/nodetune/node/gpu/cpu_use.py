"""Samples the CPU use of the work on a GPU, cheaply enough to run each second."""

from __future__ import annotations

import time
from typing import NamedTuple

from nodetune.node.linux import processes
from nodetune.node.pods.cgroups import Cgroups

# Most of a trainer's hundreds of threads sleep, so those are read only now and then.
_FULL_SCAN_EVERY, _ACTIVE_SHARE = 10, 0.005


class _ThreadStat(NamedTuple):
    at_ns: int
    ran_ns: int
    waited_ns: int
    active: bool


class PodThreads:
    def __init__(self, cgroups: Cgroups, pod: str, containers: list[str]) -> None:
        self._cgroups, self._pod, self._limited = cgroups, pod, [pod, *containers]

    def threads(self) -> list[int]:
        return self._cgroups.threads(self._pod)

    def counters_us(self) -> tuple[int | None, list[int]]:
        """Return the CPU time that it has used, and for how long each limit has held it back."""
        stats = [self._cgroups.stat(group) for group in self._limited]
        return stats[0].get("usage_usec", 0), [stat.get("throttled_usec", 0) for stat in stats]


class ProcessTrees:
    """Processes outside pods, with their descendants. Their cgroups may hold much else."""

    def __init__(self, cgroups: Cgroups, pids: list[int]) -> None:
        self._cgroups, self._pids = cgroups, pids
        self._limited = sorted({processes.cgroup(f"/proc/{pid}") or "/" for pid in pids})

    def threads(self) -> list[int]:
        return processes.threads_of_trees(self._pids)

    def counters_us(self) -> tuple[int | None, list[int]]:
        return None, [self._cgroups.stat(group).get("throttled_usec", 0) for group in self._limited]


class CpuSampler:
    def __init__(self, work: PodThreads | ProcessTrees) -> None:
        self._work = work
        self._threads: dict[int, _ThreadStat] = {}
        self._totals: list[int] = []
        self._scans = 0
        self._unexplained = False

    def measure(self) -> dict[str, float]:
        """Return CPU columns since the last call: none at the first, or once the work has ended."""
        used_us, held_us = self._work.counters_us()
        before, self._totals = self._totals, [time.monotonic_ns() // 1000, used_us or 0, *held_us]
        shares = self._scan_threads()
        if not (before and self._threads):
            return {}
        elapsed, used, *held = (max(0, now - then) for now, then in zip(self._totals, before))
        ran, waited = sum(share[0] for share in shares), sum(share[1] for share in shares)
        # With no total to show a thread that was missed, all are read each time.
        self._unexplained = used_us is None or used / elapsed > 1.5 * ran + 0.1
        if used_us is None:
            used = round(ran * elapsed)
        # Divided by wall time at least, so that a pod that wants little CPU is not starved.
        throttled = 100 * max(held) / max(used + max(held), elapsed)
        figures = {
            "cpu_busy": min(100, 100 * max((share[0] for share in shares), default=0)),
            "cpu_wait": max(100 * waited / max(ran + waited, 1), throttled),
            "cpu_throttled": throttled,
            "cpu_cores": used / elapsed,
        }
        return {name: round(value, 2) for name, value in figures.items()}

    def _scan_threads(self) -> list[tuple[float, float]]:
        """Return each thread's share of time running and waiting."""
        known = self._threads
        if self._unexplained or self._scans % _FULL_SCAN_EVERY == 0:
            due = self._work.threads()
            self._threads = {}
        else:
            due = [thread for thread, stat in known.items() if stat.active]
        self._scans += 1
        shares, now = [], time.monotonic_ns()
        for thread in due:
            counters, last = processes.schedstat(f"/proc/{thread}"), known.get(thread)
            if counters is None:
                self._threads.pop(thread, None)
                continue
            ran, waited, active = counters.ran_ns, counters.waited_ns, True
            if last:
                elapsed = now - last.at_ns
                share = (ran - last.ran_ns) / elapsed, min(1, (waited - last.waited_ns) / elapsed)
                # The kernel counts a wait when it ends, so a thread that got no CPU shows none.
                if last.active and share == (0, 0) and processes.is_runnable(f"/proc/{thread}"):
                    share = 0, 1
                active = sum(share) > _ACTIVE_SHARE
                shares.append(share)
            self._threads[thread] = _ThreadStat(now, ran, waited, active)
        return shares
