"""Measures what the tier policy must know of how pods run. It only reads."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable, Collection, Mapping

from nodetune.model.tiers import BATCH, CRITICAL, TieredPod
from nodetune.node.linux import cgroup_files, files, processes
from nodetune.node.pods.cgroups import Cgroups
from nodetune.node.tiers.policy.feedback import next_kept
from nodetune.node.tiers.policy.weights import least_kept

_WAITING_SHARE = 0.01  # of the time; a pod that waits less has the CPU that it wants
_CONTENDED_FOR_S = 60
_STARVED_AFTER_S = 15
# For how long a pod counts as stopping after each signal. 30 s is Kubernetes' default grace period.
_STOPPING_S = {signal.SIGTERM: 30, signal.SIGKILL: 5}
# A batch pod that gets this many CPUs can end without help.
_SERVED_CPUS = 0.5


class DemandMeter:
    """Follows normal pods' CPU use, and batch pods that cannot end or run. Keys are cgroups."""

    def __init__(self, cgroups: Cgroups, root: str = "") -> None:
        self._cgroups, self._proc = cgroups, f"{root}/proc"
        self._used = _Rates(cgroups, cgroup_files.used_us)
        self._waited = _Rates(cgroups, cgroup_files.pressure_us)
        self._contended_until = self._scan_threads_at = float("-inf")
        self._stopping_until: dict[str, float] = {}
        self._run_times: dict[int, int] = {}  # of the batch threads that were runnable
        self.kept: dict[str, float] = {}
        self.starved_threads: dict[str, int] = {}

    @property
    def stopping(self) -> set[str]:
        return set(self._stopping_until)

    def measure(self, pods: Mapping[str, TieredPod], mode: str, cpus: int, now: float) -> bool:
        """Update the measurements, and return whether they changed. Call it each second."""
        before = (self.kept, self.stopping, self.starved_threads)
        self._used.begin(now)
        self._waited.begin(now)
        used_cpus = self._measure_normal_pods(pods, least_kept(pods, mode, cpus), now)
        self.kept = next_kept(pods, used_cpus, mode, cpus) if used_cpus else {}
        batch = [cgroup for cgroup, pod in pods.items() if pod.tier == BATCH]
        waiting = [cgroup for cgroup in batch if self._may_be_waiting(cgroup)]
        self._find_stopping(waiting, now)
        if now >= self._scan_threads_at:
            self._scan_threads_at = now + _STARVED_AFTER_S
            self._find_starved(waiting)
        return (self.kept, self.stopping, self.starved_threads) != before

    def _measure_normal_pods(
        self, pods: Mapping[str, TieredPod], lowerable: Collection[str], now: float
    ) -> dict[str, float]:
        """Return the CPUs that each used, or nothing while no critical pod waits for one."""
        if not lowerable:
            return {}
        # Each is asked, so that each has a reading to compare with next time.
        waits = [self._may_be_waiting(key) for key, pod in pods.items() if pod.tier == CRITICAL]
        if any(waits):
            self._contended_until = now + _CONTENDED_FOR_S
        if now > self._contended_until:
            return {}
        used = {cgroup: self._used.of(cgroup) for cgroup in lowerable}
        return {cgroup: cpus for cgroup, cpus in used.items() if cpus is not None}

    def _find_stopping(self, waiting: list[str], now: float) -> None:
        # The runtime tells a plugin of a stop only once it is over. But a signal stays pending
        # for as long as its process gets no CPU.
        until = {cgroup: end for cgroup, end in self._stopping_until.items() if end > now}
        for cgroup in waiting:
            if (self._used.of(cgroup) or 0) >= _SERVED_CPUS and cgroup not in until:
                continue
            for process in self._cgroups.processes(cgroup):
                for pending in _stop_signals(files.read(f"{self._proc}/{process}/status")):
                    until[cgroup] = max(until.get(cgroup, now), now + _STOPPING_S[pending])
        self._stopping_until = until

    def _find_starved(self, waiting: list[str]) -> None:
        before, self._run_times, self.starved_threads = self._run_times, {}, {}
        for cgroup in waiting:
            starved = 0
            for thread in self._cgroups.threads(cgroup):
                folder = f"{self._proc}/{thread}"
                if processes.is_runnable(folder) and (schedule := processes.schedstat(folder)):
                    self._run_times[thread] = schedule.ran_ns
                    starved += schedule.ran_ns == before.get(thread)
            if starved:
                self.starved_threads[cgroup] = starved

    def _may_be_waiting(self, cgroup: str) -> bool:
        """Whether the pod waited for a CPU. Without pressure figures, it may have."""
        waited = self._waited.of(cgroup)
        return waited is None or waited >= _WAITING_SHARE


class _Rates:
    """The growth of one counter of microseconds in each cgroup, in seconds a second."""

    def __init__(self, cgroups: Cgroups, read: Callable[[str], int | None]) -> None:
        self._root, self._read = cgroups.root, read
        self._before: dict[str, int] = {}
        self._counts: dict[str, int] = {}
        self._began_at = self._window_s = 0.0

    def begin(self, now: float) -> None:
        self._before, self._counts = self._counts, {}
        self._began_at, self._window_s = now, now - self._began_at

    def of(self, cgroup: str) -> float | None:
        """Return None unless the counter can be read, and was in the last round too."""
        count = self._read(f"{self._root}/{cgroup}")
        if count is None:
            return None
        self._counts[cgroup] = count
        if cgroup not in self._before:
            return None
        return (self._counts[cgroup] - self._before[cgroup]) / 1e6 / self._window_s


def _stop_signals(status: str) -> list[signal.Signals]:
    """Return the pending signals that mean a stop, from a process's status in /proc."""
    pending = re.search(r"\nShdPnd:\t(\w+)", status)
    if pending is None:
        return []
    # The runtime sends SIGTERM only to a container's first process.
    is_first = re.search(r"\nNSpid:.*\t1\n", status)
    stops = (signal.SIGKILL, signal.SIGTERM) if is_first else (signal.SIGKILL,)
    return [stop for stop in stops if int(pending[1], 16) >> (stop - 1) & 1]
