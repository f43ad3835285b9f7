"""Follows one pod through its cgroup's counters, and reads its threads only when those move."""

from __future__ import annotations

from typing import NamedTuple

from nodetune.model.cpuset import CpuSet
from nodetune.node.linux import cgroup_files, files, processes
from nodetune.node.pods.cgroups import Cgroups
from nodetune.node.recorder.attribution.losses import Reading

# Threads are read once one of them may have waited for this share of the time.
_NOTABLE_PRESSURE, _NOTABLE_WHEN_LOOSE = 0.01, 0.03
_THREADS_EVERY_S, _CGROUPS_EVERY_S, _CGROUPS_WHEN_LOOSE_EVERY_S = 60, 10, 600
_MOST_LOCATED = 32


class _Totals(NamedTuple):
    """In seconds."""

    at: float
    used: float
    cpu_pressure: float
    memory_pressure: float
    io_pressure: float

    @property
    def longest_wait(self) -> float:
        """About the most that one thread waited, given that pressure is a mean over CPUs."""
        return min(self.at, self.cpu_pressure * (1 + self.used / self.at))


class _Thread(NamedTuple):
    ran_s: float
    waited_s: float
    active: bool = True


class PodCounters:
    def __init__(
        self, cgroups: Cgroups, cgroup: str, now_s: float, *, closely: bool = True
    ) -> None:
        """Unless it is followed `closely`, only pressure makes it read more than the totals."""
        self._cgroups, self._cgroup = cgroups, cgroup
        self._folder = f"{cgroups.root}/{cgroup}"
        self.has_pressure = cgroup_files.pressure_us(self._folder) is not None
        self._is_loose = self.has_pressure and not closely
        self._groups: list[str] = []
        self._throttled: dict[str, float] = {}
        self._listed_at = 0.0
        self.cpus = CpuSet()  # empty where it has no cpuset
        self.has_whole_limit = False  # it or a container may use a whole number of CPUs
        self._list_cgroups(now_s)
        self._read_throttling()
        self._totals = self._totals_at_threads = self._read_totals(now_s)
        self._threads: dict[int, _Thread] = {}
        if self._is_loose:
            # Its threads' counters then stand for the cgroup's whole life.
            self._totals_at_threads = _Totals(now_s, 0, 0, 0, 0)
        else:
            self._read_threads(0, every_sleeper=False)
        self._counted_early_s = 0.0
        self._limit_events = self._read_limit_events()

    def read(self, now_s: float, *, is_exposed: bool) -> Reading:
        """Return what has changed since the last call.

        Its threads are read if they waited, or if they ran and it `is_exposed` to a disturbed CPU.
        """
        before, self._totals = self._totals, self._read_totals(now_s)
        grown = _Totals(*(max(0, now - then) for now, then in zip(self._totals, before)))
        # A wait for a page to come back counts as both.
        io_s = max(0, grown.io_pressure - grown.memory_pressure)
        reading = Reading(grown.at, grown.used, memory_s=grown.memory_pressure, io_s=io_s)
        notable = _NOTABLE_WHEN_LOOSE if self._is_loose else _NOTABLE_PRESSURE
        pressed = grown.longest_wait >= notable * grown.at
        list_every_s = _CGROUPS_WHEN_LOOSE_EVERY_S if self._is_loose else _CGROUPS_EVERY_S
        if pressed or now_s - self._listed_at >= list_every_s:
            self._list_cgroups(now_s, again=pressed)
            reading.cgroups_listed = len(self._groups)
        reading.throttled_s = self._read_throttling()
        stale = not self._is_loose and now_s - self._totals_at_threads.at >= _THREADS_EVERY_S
        is_exposed = is_exposed and grown.used > _NOTABLE_PRESSURE * grown.at
        if pressed or is_exposed or stale or not self.has_pressure:
            self._add_threads(reading, grown)
        else:
            self._counted_early_s = 0
        return reading

    def locate(self, reading: Reading) -> dict[int, float]:
        """Return the seconds that its most active threads ran, by the CPU they were last on."""
        active = sorted(reading.runs, key=lambda tid: -reading.runs[tid] - reading.waits[tid])
        found: dict[int, float] = {}
        for tid in active[:_MOST_LOCATED]:
            if stat := processes.stat(f"/proc/{tid}"):
                found[stat.last_cpu] = found.get(stat.last_cpu, 0) + reading.runs[tid]
        return found

    def hit_memory_limit(self) -> bool:
        """Return whether it has reached its own limit since the last call."""
        before, self._limit_events = self._limit_events, self._read_limit_events()
        return self._limit_events > before

    def _add_threads(self, reading: Reading, grown: _Totals) -> None:
        before, self._totals_at_threads = self._totals_at_threads, self._totals
        # A thread that runs with no tick has counters as still as a starved one's, but no pressure.
        starved_s = grown.longest_wait if self.has_pressure else grown.at
        growth = self._read_threads(starved_s, every_sleeper=grown.cpu_pressure > 0.9 * grown.at)
        reading.threads_read = len(self._threads)
        # Threads may last have been read long ago. The cgroup says how much of that is recent.
        run_part = _part(grown.used, self._totals.used - before.used)
        wait_part = _part(grown.cpu_pressure, self._totals.cpu_pressure - before.cpu_pressure)
        for tid, (ran_s, waited_s) in growth.items():
            reading.runs[tid], reading.waits[tid] = ran_s * run_part, waited_s * wait_part
        # Pressure also has the threads that have ended, and waits that no thread has counted yet.
        waited_s = sum(reading.waits.values())
        reading.waited_s = max(waited_s - self._counted_early_s, grown.cpu_pressure)
        self._counted_early_s = min(grown.at, self._counted_early_s + reading.waited_s - waited_s)

    def _read_threads(
        self, starved_s: float, every_sleeper: bool
    ) -> dict[int, tuple[float, float]]:
        """Return the seconds that each active thread ran and waited, since it was last read."""
        known, self._threads, growth = self._threads, {}, {}
        listed = (files.read(f"{group}/cgroup.threads").split() for group in self._groups)
        for tid in (int(tid) for group in listed for tid in group):
            if not (counters := processes.schedstat(f"/proc/{tid}")):
                continue
            last = known.get(tid) or _Thread(0, 0)
            ran_s, waited_s = counters.ran_ns / 1e9, max(counters.waited_ns / 1e9, last.waited_s)
            active = ran_s > last.ran_s
            # The kernel counts a wait when it ends, so a thread that got no CPU shows none.
            if (
                not active
                and (last.active or every_sleeper)
                and processes.is_runnable(f"/proc/{tid}")
            ):
                active, waited_s = True, waited_s + starved_s
            self._threads[tid] = _Thread(ran_s, waited_s, active)
            if active:
                growth[tid] = ran_s - last.ran_s, waited_s - last.waited_s
        return growth

    def _list_cgroups(self, now_s: float, again: bool = False) -> None:
        """Find its containers, their CPUs, and those that have a limit."""
        below = self._cgroups.with_descendants(self._cgroup)
        groups = [f"{self._cgroups.root}/{group}" for group in below]
        if again and groups == self._groups and now_s - self._listed_at < _CGROUPS_EVERY_S:
            return
        self._groups, self._listed_at = groups, now_s
        self.cpus = CpuSet.parse(files.read_line(f"{self._folder}/cpuset.cpus.effective"))
        limits = {}
        for group in groups:
            if (limit := cgroup_files.cpu_limit(group)) is not None:
                limits[group] = limit
        # Any throttling of a new container is recent, or its pressure would have had it listed.
        self._throttled = {group: self._throttled.get(group, 0) for group in limits}
        # From 1.33 the kubelet sets no limit on a pod that has CPUs to itself.
        whole = (cpus.is_integer() for cpus in limits.values())
        self.has_whole_limit = self._folder not in limits or any(whole)

    def _read_throttling(self) -> float:
        before = self._throttled
        self._throttled = {group: _seconds(cgroup_files.throttled_us(group)) for group in before}
        grown = {group: max(0, self._throttled[group] - before[group]) for group in before}
        return max(grown.pop(self._folder, 0), sum(grown.values()))

    def _read_totals(self, now_s: float) -> _Totals:
        used = _seconds(cgroup_files.used_us(self._folder))
        if not self.has_pressure:
            return _Totals(now_s, used, 0, 0, 0)
        cpu = cgroup_files.pressure_us(self._folder, "cpu")
        memory = cgroup_files.pressure_us(self._folder, "memory")
        # Loaders wait for a disk by design, so that counts only when nothing else of it runs.
        io = cgroup_files.pressure_us(self._folder, "io", full=True)
        return _Totals(now_s, used, _seconds(cpu), _seconds(memory), _seconds(io))

    def _read_limit_events(self) -> int:
        events = files.read_line(f"{self._folder}/memory.events")
        return sum(cgroup_files.counter(events, name) or 0 for name in ("high", "max"))


def _seconds(microseconds: int | None) -> float:
    return (microseconds or 0) / 1e6


def _part(recent: float, whole: float) -> float:
    return min(1, recent / whole) if whole > 0 else 1
