"""One pod's CPU use, wait and throttling, from its threads and cgroups."""

from __future__ import annotations

import re
import time
from typing import NamedTuple, TypedDict

from nodetune.node.linux import files, processes
from nodetune.node.pods.cgroups import Cgroups


class PodFigures(TypedDict):
    # Over the time since the last measurement.
    used_cpus: float
    wanted_cpus: float
    cpu_wait_percent: float
    throttled_percent: float
    runnable: int  # threads, now
    # Totals, which never fall.
    cpu_s: float
    wait_s: float
    involuntary_switches: int
    throttled_periods: int
    throttled_s: float


class _ThreadCounts(NamedTuple):
    ran_ns: int = 0
    waited_ns: int = 0
    switches: int = 0  # involuntary ones


class PodUsage:
    """Measures one pod. Threads come and go, so its totals add up each thread's growth."""

    def __init__(self, cgroups: Cgroups, cgroup: str) -> None:
        self._cgroups, self._cgroup = cgroups, cgroup
        self._threads: dict[int, _ThreadCounts] = {}
        self._waited_ns = self._switches = 0
        self._stats: dict[str, dict[str, int]] = {}  # each cgroup's last cpu.stat
        self._runnable: set[int] = set()
        self._measured_ns = 0
        self._cpu_s = 0.0
        self.ran: dict[int, int] = {}  # ns, by each thread that ran between the last two calls
        self._throttled_periods = self._throttled_us = 0

    def measure(self) -> PodFigures:
        """Return the pod's figures. Percentages and CPUs cover the time since the last call."""
        now_ns = time.monotonic_ns()
        window_ns, self._measured_ns = now_ns - self._measured_ns, now_ns
        ran, waited = self._read_threads(window_ns)
        # The cgroup's own count includes the threads that have ended.
        cpu_s = self._cgroups.stat(self._cgroup).get("usage_usec", 0) / 1e6
        used_cpus, self._cpu_s = (cpu_s - self._cpu_s) * 1e9 / window_ns, cpu_s
        return {
            "used_cpus": round(used_cpus, 3),
            "wanted_cpus": round(used_cpus + waited / window_ns, 3),
            "cpu_wait_percent": round(100 * waited / (ran + waited), 1) if ran + waited else 0.0,
            "throttled_percent": self._throttling(),
            "cpu_s": cpu_s,
            "wait_s": self._waited_ns / 1e9,
            "involuntary_switches": self._switches,
            "runnable": len(self._runnable),
            "throttled_periods": self._throttled_periods,
            "throttled_s": self._throttled_us / 1e6,
        }

    def _read_threads(self, window_ns: int) -> tuple[int, int]:
        """Return the nanoseconds that its threads ran and waited in the window."""
        known, was_runnable = self._threads, self._runnable
        self._threads, self._runnable, self.ran = {}, set(), {}
        ended_waits_ns = starved = 0
        for thread in self._cgroups.threads(self._cgroup):
            if (reading := _read_thread(thread)) is None:
                continue
            is_runnable, now = reading
            before = known.get(thread, _ThreadCounts())
            self._threads[thread] = now
            if now.ran_ns > before.ran_ns:
                self.ran[thread] = now.ran_ns - before.ran_ns
            ended_waits_ns += max(0, now.waited_ns - before.waited_ns)
            self._switches += max(0, now.switches - before.switches)
            if is_runnable:
                self._runnable.add(thread)
                # The kernel counts a wait when it ends, so a thread that got no CPU shows none.
                starved += thread in was_runnable and now == before
        self._waited_ns += ended_waits_ns
        return sum(self.ran.values()), ended_waits_ns + starved * window_ns

    def _throttling(self) -> float:
        """Return the highest percentage of throttled periods among the pod and its containers."""
        groups = self._cgroups.with_descendants(self._cgroup)
        before, self._stats = self._stats, {group: self._cgroups.stat(group) for group in groups}
        periods, throttled, throttled_us = (
            [now.get(key, 0) - before.get(g, {}).get(key, 0) for g, now in self._stats.items()]
            for key in ("nr_periods", "nr_throttled", "throttled_usec")
        )
        self._throttled_periods += max([0, *throttled])
        self._throttled_us += max([0, *throttled_us])
        percents = (100 * cut / every for every, cut in zip(periods, throttled) if every > 0)
        return round(max(percents, default=0.0), 1)


def _read_thread(thread: int) -> tuple[bool, _ThreadCounts] | None:
    """Return whether a thread is runnable, and its counts, unless it has ended."""
    schedule = processes.schedstat(f"/proc/{thread}")
    status = files.read(f"/proc/{thread}/status")
    switches = re.search(r"nonvoluntary_ctxt_switches:\s*(\d+)", status)
    if not (schedule and switches):
        return None
    counts = _ThreadCounts(schedule.ran_ns, schedule.waited_ns, int(switches[1]))
    return processes.is_runnable_by(status), counts
