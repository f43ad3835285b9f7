"""Runs a workload and its neighbours in the benchmark's cgroups, and always removes them."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

from nodetune.model.errors import NodetuneError
from nodetune.model.tiers import BATCH, CRITICAL, NORMAL
from nodetune.node.bench.hierarchy import Hierarchy
from nodetune.node.bench.layout import Group
from nodetune.node.bench.neighbours import LOADS, SPIN
from nodetune.node.bench.workloads import Window
from nodetune.node.linux import children, processes

_Self = TypeVar("_Self", bound="Contention")


class Contention:
    """A context manager that holds the benchmark's cgroups and the CPUs to run cases on."""

    def __init__(self, cpus: list[int]) -> None:
        self.cpus = cpus
        self._hierarchy = Hierarchy()
        self._groups: dict[str, Group] = {}
        self._neighbours: dict[int, str] = {}  # each process's load

    def __enter__(self: _Self) -> _Self:
        # The cleanup process acts when this pipe closes, which it does however this process ends.
        reader, self._cleanup_pipe = os.pipe()
        self._cleanup_pid = self._fork(functools.partial(self._clean_up_after, reader))
        os.close(reader)
        try:
            self._hierarchy.create_top()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._cleanup_pipe)
        os.waitpid(self._cleanup_pid, 0)
        self._reap_neighbours()

    def arrange(self, groups: list[Group], load: str | None = None) -> None:
        """Create or change the cgroups, and let only the neighbours with that load run."""
        for group in groups:
            if (before := self._groups.get(group.path)) is None:
                self._hierarchy.create(group)
            elif before != group:
                self._hierarchy.configure(group)
                if before.cpus != group.cpus:
                    self._hierarchy.move_threads(group)
            self._groups[group.path] = group
        for pid, own in self._neighbours.items():
            os.kill(pid, signal.SIGCONT if own == load else signal.SIGSTOP)

    def add_neighbours(self, load: str) -> None:
        """Give each neighbour pod a stopped process for every two CPUs."""
        for group in self._groups.values():
            if group.role in (BATCH, NORMAL):
                work = functools.partial(self._repeat, group, LOADS[load]())
                for _ in range(max(1, len(self.cpus) // 2)):
                    pid = self._fork(work)
                    self._neighbours[pid] = load
                    if not os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):
                        del self._neighbours[pid]
                        raise NodetuneError("a neighbour ended as it started")

    def meter_neighbours(self) -> Callable[[], float]:
        """Return a function that gives the CPUs that the neighbours have used since this call."""
        started, before = time.monotonic(), _cpu_seconds(self._neighbours)
        return lambda: (_cpu_seconds(self._neighbours) - before) / (time.monotonic() - started)

    def join_workload(self, pid: int = 0) -> None:
        """Move a process, or else this one, into the critical pod's cgroup."""
        self._hierarchy.join(self._critical, pid)

    def end_workload(self) -> None:
        self._hierarchy.kill(f"{self._hierarchy.top}/{self._critical.path}")

    def run(
        self, groups: list[Group], workload: Callable[[Window], float], seconds: float
    ) -> dict[str, float]:
        """Run a workload once among spinning neighbours, in cgroups that last for that run."""
        self.arrange(groups)
        self.add_neighbours(SPIN)
        self.arrange(groups, SPIN)
        reader, writer = Pipe(duplex=False)
        os.waitpid(self._fork(functools.partial(self._measure, workload, seconds, writer)), 0)
        self._hierarchy.clear(keep_top=True)
        self._reap_neighbours()
        self._groups.clear()
        with reader, writer:
            if not reader.poll():
                raise NodetuneError("the workload ended without a result")
            return dict(reader.recv())

    @property
    def _critical(self) -> Group:
        return next(group for group in self._groups.values() if group.role == CRITICAL)

    def _measure(
        self, workload: Callable[[Window], float], seconds: float, writer: Connection
    ) -> None:
        self.join_workload()
        result = {}

        @contextlib.contextmanager
        def measuring() -> Iterator[None]:
            batch_cpus = self.meter_neighbours()
            yield
            result["batch_cpus"] = batch_cpus()

        result["figure"] = workload(Window(seconds, measuring))
        writer.send(result)

    def _repeat(self, group: Group, work: Callable[[], object]) -> None:
        children.die_with_parent()
        self._hierarchy.join(group)
        work()
        os.kill(os.getpid(), signal.SIGSTOP)
        while True:
            work()

    def _reap_neighbours(self) -> None:
        while self._neighbours:
            os.waitpid(self._neighbours.popitem()[0], 0)

    def _clean_up_after(self, reader: int) -> None:
        os.setsid()  # out of reach of the terminal's Ctrl-C
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # and of the stop of a probe's unit
        os.read(reader, 1)
        self._hierarchy.clear(keep_top=False)

    def _fork(self, work: Callable[[], None]) -> int:
        pid = os.fork()
        if pid:
            return pid
        try:
            os.close(self._cleanup_pipe)
            work()
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)


def _cpu_seconds(pids: Iterable[int]) -> float:
    schedules = (processes.schedstat(f"/proc/{pid}") for pid in pids)
    return sum(schedule.ran_ns for schedule in schedules if schedule) / 1e9
