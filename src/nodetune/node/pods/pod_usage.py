"""One pod's CPU use, wait and throttling, from its threads and cgroups."""

from __future__ import annotations

import re
import time
from typing import Any

from nodetune.node.linux import files, processes
from nodetune.node.pods.cgroups import Cgroups


class PodUsage:
    """Measures one pod. Threads come and go, so its totals add up each thread's growth."""

    def __init__(self, cgroups: Cgroups, cgroup: str) -> None:
        self._cgroups, self._cgroup = cgroups, cgroup
        self._threads: dict[int, tuple[int, ...]] = {}
        self._totals: tuple[int, ...] = (0, 0, 0)  # ns running, ns waiting, involuntary switches
        self._stats: dict[str, dict[str, int]] = {}  # each cgroup's last cpu.stat
        self._runnable: set[int] = set()
        self._measured_ns = 0
        self._cpu_s = 0.0
        self.ran: dict[int, int] = {}  # ns, by each thread that ran between the last two calls
        self._throttled_periods = self._throttled_us = 0

    def measure(self) -> dict[str, Any]:
        """Return the pod's figures. Percentages and CPUs cover the time since the last call."""
        readings = {thread: _read_thread(thread) for thread in self._cgroups.threads(self._cgroup)}
        threads = {thread: read[1:] for thread, read in readings.items() if read}
        pairs = [(now, self._threads.get(thread, (0, 0, 0))) for thread, now in threads.items()]
        growth = [sum(max(0, now[i] - before[i]) for now, before in pairs) for i in range(3)]
        grown = zip(threads, (now[0] - before[0] for now, before in pairs))
        self.ran = {thread: ns for thread, ns in grown if ns > 0}
        # The kernel counts a wait when it ends, so a thread that never got a CPU shows none.
        runnable = {thread for thread, read in readings.items() if read and read[0]}
        starved = [t for t in runnable & self._runnable if threads[t] == self._threads[t]]
        now_ns = time.monotonic_ns()
        window_ns = now_ns - self._measured_ns
        unended_wait = len(starved) * window_ns
        self._threads, self._runnable, self._measured_ns = threads, runnable, now_ns
        self._totals = tuple(total + grown for total, grown in zip(self._totals, growth))
        ran, waited = growth[0], growth[1] + unended_wait
        # The cgroup's own count includes the threads that have ended.
        cpu_s = self._cgroups.stat(self._cgroup).get("usage_usec", 0) / 1e6
        used_cpus, self._cpu_s = (cpu_s - self._cpu_s) * 1e9 / window_ns, cpu_s
        return {
            "used_cpus": round(used_cpus, 3),
            "wanted_cpus": round(used_cpus + waited / window_ns, 3),
            "cpu_wait_percent": round(100 * waited / (ran + waited), 1) if ran + waited else 0.0,
            "throttled_percent": self._throttling(),
            "cpu_s": cpu_s,
            "wait_s": self._totals[1] / 1e9,
            "involuntary_switches": self._totals[2],
            "runnable": len(runnable),
            "throttled_periods": self._throttled_periods,
            "throttled_s": self._throttled_us / 1e6,
        }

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


def _read_thread(thread: int) -> tuple[int, ...] | None:
    """Return whether a thread is runnable, its run and wait times, and its forced switches."""
    schedule = processes.schedstat(f"/proc/{thread}")
    status = files.read(f"/proc/{thread}/status")
    switches = re.search(r"nonvoluntary_ctxt_switches:\s*(\d+)", status)
    if not (schedule and switches):
        return None
    return processes.is_runnable_by(status), schedule.ran_ns, schedule.waited_ns, int(switches[1])
