"""Every thread on the node: whose it is, where it may run, and how much it has."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nodetune.model import paths
from nodetune.model.cpuset import CpuSet
from nodetune.node.linux import processes, slurm
from nodetune.node.linux.processes import ProcessStat, Schedstat

_STUCK_S = 1.0


class Thread(NamedTuple):
    id: int
    name: str
    state: str
    cpu: int  # where it last ran
    kernel: bool
    realtime: bool
    ran_ns: int
    slices: int

    @property
    def cgroup(self) -> str:
        return (processes.cgroup(f"/proc/{self.id}") or "").lstrip("/")

    @property
    def owner(self) -> str:
        cgroup = "" if self.kernel else self.cgroup
        if cgroup.startswith("kubepods"):
            return "pod"
        top, *below = cgroup.split("/")
        if top == paths.UNCONFINED_SLICE or any(map(slurm.holds_jobs, below[:1])):
            return "unconfined"
        return "probe" if cgroup == paths.PROBE_UNIT else "kernel" if self.kernel else "host"


def affinity(thread: int) -> CpuSet:
    """Empty for a thread that has ended."""
    with contextlib.suppress(OSError):
        return CpuSet.of(os.sched_getaffinity(thread))
    return CpuSet()


def all_threads() -> dict[int, Thread]:
    found = {}
    for stat, schedule in read_past_the_stuck(_thread_folders()):
        found[stat.pid] = Thread(
            id=stat.pid,
            name=stat.name,
            state=stat.state,
            cpu=stat.last_cpu,
            kernel=stat.is_kernel_thread,
            realtime=stat.is_real_time,
            ran_ns=schedule.ran_ns,
            slices=schedule.slices,
        )
    return found


def read_past_the_stuck(folders: Iterable[str]) -> list[tuple[ProcessStat, Schedstat]]:
    """Return the stat and schedstat of each thread that has not ended.

    Reading stat waits while its process is inside exec, where a starved one can stay for minutes.
    """
    due, found, priority = deque(folders), [], os.getpriority(os.PRIO_PROCESS, 0)

    def read() -> None:
        with contextlib.suppress(PermissionError):  # the jitter probe's is not inherited
            os.setpriority(os.PRIO_PROCESS, 0, priority)
        with contextlib.suppress(IndexError):
            while folder := due.popleft():
                stat, schedule = processes.stat(folder), processes.schedstat(folder)
                if stat and schedule:
                    found.append((stat, schedule))

    while due:
        reader, left = threading.Thread(target=read, daemon=True), None
        reader.start()
        while reader.is_alive() and left != len(due):
            left = len(due)
            reader.join(_STUCK_S)
    return found.copy()


def _thread_folders() -> Iterator[str]:
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            yield from [f"/proc/{process}/task/{id}" for id in os.listdir(f"/proc/{process}/task")]
