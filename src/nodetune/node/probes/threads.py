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
from nodetune.node.linux import files, slurm

_PF_KTHREAD = 0x00200000
_STUCK_S = 1.0
# Positions in /proc/PID/stat, counted from the field after the name.
_STATE, _FLAGS, _PROCESSOR, _POLICY = 0, 6, 36, 38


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
        return files.read(f"/proc/{self.id}/cgroup").rpartition("0::/")[2].strip()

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
    for line, counters in read_past_the_stuck(_thread_folders()):
        head, _, tail = line.rpartition(") ")
        stat, schedule = tail.split(), counters.split()
        if stat and schedule:
            thread, _, name = head.partition(" (")
            found[int(thread)] = Thread(
                id=int(thread),
                name=name,
                state=stat[_STATE],
                cpu=int(stat[_PROCESSOR]),
                kernel=bool(int(stat[_FLAGS]) & _PF_KTHREAD),
                realtime=int(stat[_POLICY]) in (os.SCHED_FIFO, os.SCHED_RR),
                ran_ns=int(schedule[0]),
                slices=int(schedule[2]),
            )
    return found


def read_past_the_stuck(folders: Iterable[str]) -> list[tuple[str, str]]:
    """Each one's stat and schedstat.

    Reading stat waits while its process is inside exec, where a starved one can stay for minutes.
    """
    due, found, priority = deque(folders), [], os.getpriority(os.PRIO_PROCESS, 0)

    def read() -> None:
        with contextlib.suppress(PermissionError):  # the jitter probe's is not inherited
            os.setpriority(os.PRIO_PROCESS, 0, priority)
        with contextlib.suppress(IndexError):
            while folder := due.popleft():
                stat = files.read_line(f"{folder}/stat")
                found.append((stat, files.read_line(f"{folder}/schedstat")))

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
