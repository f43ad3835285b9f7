"""Runs a workload and its neighbours in the benchmark's cgroups, and always removes them."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe

from nodetune.errors import NodetuneError
from nodetune.model.cpuset import CpuSet
from nodetune.node import files
from nodetune.node.bench.hierarchy import Hierarchy
from nodetune.node.bench.layout import Group
from nodetune.node.bench.workloads import Window
from nodetune.node.cgroups import ROOT
from nodetune.node.probes.jitter import held_by_tenants
from nodetune.tiers import BATCH, CRITICAL, NORMAL

_CPUS = 2


class Arena:
    """A context manager that holds the benchmark's cgroups and two CPUs to run cases on."""

    def __init__(self) -> None:
        self._hierarchy = Hierarchy()
        self.cpus = self._choose_cpus()

    def __enter__(self) -> Arena:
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

    def run(
        self, groups: list[Group], workload: Callable[[Window], float], seconds: float
    ) -> dict[str, float]:
        for group in groups:
            self._hierarchy.create(group)
        neighbours = [group for group in groups if group.role in (BATCH, NORMAL)]
        pids = [self._fork(functools.partial(self._spin, group)) for group in neighbours]
        critical = next(group for group in groups if group.role == CRITICAL)
        reader, writer = Pipe(duplex=False)
        measure = functools.partial(self._measure, critical, pids, workload, seconds, writer)
        os.waitpid(self._fork(measure), 0)
        self._hierarchy.clear(keep_top=True)
        for pid in pids:
            # One that had yet to join its cgroup finds it gone, and ends.
            os.waitpid(pid, 0)
        with reader, writer:
            if not reader.poll():
                raise NodetuneError("the workload ended without a result")
            return dict(reader.recv())

    def _measure(
        self,
        group: Group,
        neighbours: list[int],
        workload: Callable[[Window], float],
        seconds: float,
        writer: Connection,
    ) -> None:
        self._hierarchy.join(group)
        result = {}

        @contextlib.contextmanager
        def measuring() -> Iterator[None]:
            started, before = time.monotonic(), _cpu_seconds(neighbours)
            yield
            used_s = _cpu_seconds(neighbours) - before
            result["batch_cpus"] = used_s / (time.monotonic() - started)

        result["figure"] = workload(Window(seconds, measuring))
        writer.send(result)

    def _spin(self, group: Group) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._hierarchy.join(group)
            while True:
                pass

    def _clean_up_after(self, reader: int) -> None:
        os.setsid()  # out of reach of the terminal's Ctrl-C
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

    def _choose_cpus(self) -> list[int]:
        # A login on a tuned node is held on housekeeping CPUs, and a top-level cgroup is not.
        everywhere = CpuSet.parse(files.read(f"{ROOT}/cpuset.cpus.effective"))
        usable = everywhere or CpuSet.of(os.sched_getaffinity(0))
        unbalanced = CpuSet.parse(files.read("/sys/devices/system/cpu/isolated"))
        free = list(usable - unbalanced - held_by_tenants("/var/lib/kubelet/cpu_manager_state"))
        if len(free) < _CPUS:
            raise NodetuneError(f"bench needs {_CPUS} load-balanced CPUs that no pod holds")
        return free[-_CPUS:]


def _cpu_seconds(pids: list[int]) -> float:
    return sum(int(files.read(f"/proc/{pid}/schedstat").split()[0]) for pid in pids) / 1e9
