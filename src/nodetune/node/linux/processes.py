"""Reads a process's or a thread's files in /proc: schedstat, stat, status and cgroup.

The services call these for every thread of a pod each second, so each is one short read.
"""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from nodetune.node.linux import files

KTHREADD = 2  # the parent of the kernel's threads
REAL_TIME_POLICIES = (os.SCHED_FIFO, os.SCHED_RR, 6)  # the last is SCHED_DEADLINE
_PF_KTHREAD = 0x00200000


class Schedstat(NamedTuple):
    """The kernel counts a wait when it ends, so a thread that gets no CPU at all shows none."""

    ran_ns: int
    waited_ns: int
    slices: int


class ProcessStat(NamedTuple):
    pid: int
    name: str
    fields: list[str]  # those after the name, so proc_pid_stat(5) numbers each 3 higher

    @property
    def state(self) -> str:
        return self.fields[0]

    @property
    def parent(self) -> int:
        return int(self.fields[1])

    @property
    def is_kernel_thread(self) -> bool:
        return bool(int(self.fields[6]) & _PF_KTHREAD)

    @property
    def cpu_ticks(self) -> int:
        return int(self.fields[11]) + int(self.fields[12])

    @property
    def start_ticks(self) -> int:
        return int(self.fields[19])

    @property
    def last_cpu(self) -> int:
        return int(self.fields[36])

    @property
    def is_real_time(self) -> bool:
        return int(self.fields[38]) in REAL_TIME_POLICIES


def schedstat(folder: str) -> Schedstat | None:
    """Read the thread in a folder such as /proc/7. Return None once it has ended."""
    counters = files.read_line(f"{folder}/schedstat").split()
    if not counters:
        return None
    return Schedstat(int(counters[0]), int(counters[1]), int(counters[2]))


def stat(folder: str) -> ProcessStat | None:
    """Return None once it has ended. This waits for as long as it is starved inside exec."""
    return parse_stat(files.read_line(f"{folder}/stat"))


def parse_stat(text: str) -> ProcessStat | None:
    # A process names itself, with any spaces and brackets that it likes.
    head, _, tail = text.rpartition(") ")
    if not head:
        return None
    pid, _, name = head.partition(" (")
    return ProcessStat(int(pid), name, tail.split())


def is_runnable(folder: str) -> bool:
    """Return whether it is on a run queue. Unlike `stat`, this never waits."""
    return is_runnable_by(files.read_line(f"{folder}/status"))


def is_runnable_by(status: str) -> bool:
    return "\nState:\tR" in status


def threads_of_trees(pids: list[int]) -> list[int]:
    """Return the threads of these processes and of all their descendants."""
    threads: set[int] = set()
    waiting = list(pids)
    while waiting:
        tasks = f"/proc/{waiting.pop()}/task"
        with contextlib.suppress(OSError):  # it has ended
            for thread in set(map(int, os.listdir(tasks))) - threads:
                threads.add(thread)
                waiting += map(int, files.read(f"{tasks}/{thread}/children").split())
    return sorted(threads)


def has_open(pid: int, part_of_a_path: str) -> bool:
    """Return whether a process is known to have such a file open."""
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if part_of_a_path in os.readlink(f"/proc/{pid}/fd/{descriptor}"):
                    return True
    return False


def cgroup(folder: str) -> str | None:
    """Return its cgroup v2 path, with a leading slash. None: it has ended, or has only v1."""
    return parse_cgroups(files.read_line(f"{folder}/cgroup")).get("")


def parse_cgroups(text: str) -> dict[str, str]:
    """Return a process's cgroup for each v1 controller, and under "" its v2 cgroup."""
    found = {}
    for line in text.split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path:
            for controller in controllers.split(","):
                found[controller] = path.removesuffix(" (deleted)")
    return found
