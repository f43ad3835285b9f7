"""Measures the CPU time of the host's services, interrupts and kernel threads.

That is what a plan moves to the housekeeping CPUs. Pods, jobs, containers, logins and nodetune
itself are left out.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.model.snapshot import to_text
from nodetune.node.linux import cgroup_files, commands, processes
from nodetune.node.linux.interrupts import KernelStat
from nodetune.node.linux.tree import Tree

Load = dict[str, float]  # CPUs, by a unit's cgroup or by one of these two names
INTERRUPTS, KERNEL_THREADS = "interrupts", "kernel threads"

_CGROUPS = "/sys/fs/cgroup"
_HOST_UNIT = re.compile(r"(?!nodetune).*\.(service|mount)|init\.scope|run-.*\.scope")
_HOST_SLICE = re.compile(r"(?!kubepods|user\.slice).*\.slice")
# Each stays on its own CPU. ksoftirqd's time also counts as that of interrupts.
_PER_CPU_THREAD = re.compile(r"(ksoftirqd|kworker|migration|idle_inject)/\d")
# Over less time, the work of booting would weigh too much in an average.
_SETTLED_S = 3600
_SHORTEST_WINDOW_S, _WINDOW_S, _WINDOWS = 0.1, 1.0, 3
# Half of the smallest housekeeping set. Under it, no split can be too small.
_NEGLIGIBLE_CPUS = 0.5


class Meter:
    """Starts to measure as it is made, so that a quiet host costs no waiting."""

    def __init__(
        self,
        tree: Tree,
        sleep: Callable[[float], None] = time.sleep,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._tree, self._sleep, self._clock = tree, sleep, clock
        own_cgroups = processes.parse_cgroups(self._text("/proc/self/cgroup"))
        self._own_cgroup = own_cgroups.get("", "").lstrip("/")
        self._used_s, self._read_at = dict(self._cpu_seconds()), clock()

    def since_boot(self) -> Load:
        """Return the average load, or none on a host that booted less than an hour ago."""
        uptime_s = float(self._text("/proc/uptime").partition(" ")[0] or 0)
        if uptime_s < _SETTLED_S:
            return {}
        return _rounded({name: used_s / uptime_s for name, used_s in self._used_s.items()})

    def steady(self, bursty_units: set[str], starting_units: Callable[[], set[str]]) -> Load:
        """Return the load that lasts through every one of a few seconds.

        Units whose work comes in long bursts, or that are still starting, are left out.
        """
        load = _without(self._next_window(_SHORTEST_WINDOW_S), bursty_units)
        if sum(load.values()) <= _NEGLIGIBLE_CPUS:
            return {}
        left_out = bursty_units | starting_units()
        windows: list[Load] = []
        for _ in range(_WINDOWS):
            windows.append(_without(self._next_window(_WINDOW_S), left_out))
            if sum(windows[-1].values()) <= _NEGLIGIBLE_CPUS:
                return {}
        return _rounded(min(windows, key=lambda window: sum(window.values())))

    def _next_window(self, least_s: float) -> Load:
        self._sleep(max(0, self._read_at + least_s - self._clock()))
        before, started = self._used_s, self._read_at
        self._used_s, self._read_at = dict(self._cpu_seconds()), self._clock()
        # A unit that restarted, or a thread that ended, has taken its count with it.
        return {
            name: max(0, used_s - before.get(name, 0)) / (self._read_at - started)
            for name, used_s in self._used_s.items()
        }

    def _cpu_seconds(self) -> Iterator[tuple[str, float]]:
        ticks_per_s = os.sysconf("SC_CLK_TCK")
        yield INTERRUPTS, KernelStat(self._text("/proc/stat")).interrupts_s
        for pid in self._text(f"{_CGROUPS}/cgroup.procs").split():
            stat = processes.parse_stat(self._text(f"/proc/{pid}/stat"))
            if stat and stat.parent == processes.KTHREADD and not _PER_CPU_THREAD.match(stat.name):
                yield f"{KERNEL_THREADS}:{pid}", stat.cpu_ticks / ticks_per_s
        for cgroup in self._host_units(""):
            cpu_stat = self._text(f"{_CGROUPS}/{cgroup}/cpu.stat")
            used_us = cgroup_files.counter(cpu_stat, "usage_usec")
            if used_us is not None and not f"{self._own_cgroup}/".startswith(f"{cgroup}/"):
                yield cgroup, used_us / 1e6

    def _host_units(self, parent: str) -> Iterator[str]:
        for name in self._tree.names(f"{_CGROUPS}/{parent}"):
            if _HOST_UNIT.fullmatch(name):
                yield parent + name
            elif _HOST_SLICE.fullmatch(name) and name != paths.UNCONFINED_SLICE:
                yield from self._host_units(f"{parent}{name}/")

    def _text(self, path: str) -> str:
        return to_text(self._tree.read(path) or b"")


def starting_units() -> set[str]:
    """Return the units with a job, such as cloud-init's or a timer's while they do their work."""
    try:
        jobs = commands.run(["systemctl", "list-jobs", "--no-legend", "--full"], 30)
    except NodetuneError:  # they count, then
        return set()
    return set(re.findall(r"\S+\.service", jobs))


def _without(load: Load, units: set[str]) -> Load:
    return {name: cpus for name, cpus in load.items() if name.rpartition("/")[2] not in units}


def _rounded(load: Load) -> Load:
    """Add up the kernel's threads, and drop what is under a hundredth of a CPU."""
    merged: Load = {}
    for name, cpus in load.items():
        key = KERNEL_THREADS if name.startswith(KERNEL_THREADS) else name
        merged[key] = merged.get(key, 0) + cpus
    return {name: round(cpus, 2) for name, cpus in merged.items() if cpus >= 0.01}
