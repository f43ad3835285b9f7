"""Runs loops in processes of their own, each pinned to a CPU, through one shared window."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

from nodetune.node.linux import children
from nodetune.node.probes.histogram import Histogram
from nodetune.node.probes.loops import Running
from nodetune.node.probes.results import LoopResult

_WARMING, _MEASURING, _DONE = 0, 1, 2
_PR_SET_NAME = 15
_STRAGGLER_S = 2.0


class Job(NamedTuple):
    loop: Callable[[Running], Histogram]
    cpu: int


class WorkerPool:
    def __init__(self, jobs: list[Job]) -> None:
        # The phase, then a byte for each worker that has reached its CPU. Reading memory
        # needs no system call, which would itself disturb the loops.
        self._shared = mmap.mmap(-1, 1 + len(jobs))
        self._jobs = jobs
        self._pipes: list[Connection] = []
        self.pids: list[int] = []

    @contextlib.contextmanager
    def warm(self) -> Iterator[None]:
        try:
            for index, job in enumerate(self._jobs, 1):
                self._start(index, job)
            deadline = time.monotonic() + _STRAGGLER_S
            while not all(self._shared[1:]) and time.monotonic() < deadline:
                time.sleep(0.02)
            yield
        finally:
            self._end()

    def measure(self) -> None:
        self._shared[0] = _MEASURING

    def results(self) -> list[LoopResult | None]:
        """In the order of the jobs; None for a worker that was kept off its CPU."""
        self._shared[0] = _DONE
        deadline = time.monotonic() + _STRAGGLER_S
        return [_read_result(pipe, deadline) for pipe in self._pipes]

    def _start(self, index: int, job: Job) -> None:
        reader, writer = Pipe(duplex=False)
        pid = os.fork()
        if pid == 0:
            try:
                self._work(index, job, writer)
            finally:
                os._exit(0)
        writer.close()
        self._pipes.append(reader)
        self.pids.append(pid)

    def _work(self, index: int, job: Job, writer: Connection) -> None:
        libc, shared = ctypes.CDLL(None), self._shared
        children.die_with_parent()
        libc.prctl(_PR_SET_NAME, f"nodetune-{job.loop.__name__}".encode(), 0, 0, 0)
        os.sched_setaffinity(0, [job.cpu])
        shared[index] = 1
        job.loop(lambda: shared[0] == _WARMING)
        started = time.monotonic_ns()
        histogram = job.loop(lambda: shared[0] == _MEASURING)
        lost = 100 * histogram.total_ns / (time.monotonic_ns() - started)
        writer.send({**histogram.summary(), "lost_percent": round(lost, 3)})

    def _end(self) -> None:
        for pid in self.pids:
            os.kill(pid, signal.SIGKILL)
            # Behind a real-time hog, a process cannot even run far enough to die.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(pid, os.sched_getaffinity(0))
        for pid, pipe in zip(self.pids, self._pipes):
            os.waitpid(pid, 0)
            pipe.close()


def _read_result(pipe: Connection, deadline: float) -> LoopResult | None:
    with contextlib.suppress(EOFError):
        if pipe.poll(max(0.0, deadline - time.monotonic())):
            result: LoopResult = pipe.recv()
            return result
    return None
