"""Takes all of a node's free GPUs through the test."""

from __future__ import annotations

import contextlib
import os
import select
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import NodetuneError
from nodetune.node.function import node_function
from nodetune.node.gpu.selftest import findings
from nodetune.node.gpu.selftest.child import Child
from nodetune.node.gpu.selftest.holders import NodeGpus
from nodetune.node.gpu.selftest.results import (
    PASS,
    UNKNOWN,
    GpuMeasurements,
    GpuResult,
    NotPassed,
)
from nodetune.node.gpu.selftest.subject import Cpus, Peers, Subject
from nodetune.node.kubelet import cpu_checkpoint
from nodetune.node.linux.tree import Folder
from nodetune.node.pods import gpu_locality
from nodetune.node.pods.gpu_allocations import kubelet_roots

Result = TypeVar("Result")
_BETWEEN_LOOKS_S = 1.0  # for pods that were given a GPU meanwhile
# Of the steps that can hang one after another, on a node of sixteen GPUs.
_MOST_HANGS = 24


@dataclass(frozen=True)
class Request:
    ptx: str
    launch_s: float  # for each GPU in turn
    stress_s: float  # for all at once
    patience_s: float  # with the driver, in any one step


@node_function(takes_s=lambda request, **_: request.stress_s + _MOST_HANGS * request.patience_s)
def run(request: Request, root: str = "") -> list[GpuResult]:
    """Test each free GPU. Speeds are measured, and left to the caller to judge."""
    with contextlib.closing(NodeGpus(root)) as node, contextlib.ExitStack() as ending:
        gpus = [_Gpu(found, request, root, ending) for found in node.gpus]
        _NodeRun(node, gpus, request, root).test()
    return findings.judged([gpu.record for gpu in gpus], root)


class _Gpu:
    def __init__(
        self, found: GpuMeasurements, request: Request, root: str, ending: contextlib.ExitStack
    ) -> None:
        self.uuid = found.uuid
        self.result = GpuResult(found)
        self.record = findings.GpuRecord(self.result)
        self.child = Child(Subject(found, request.ptx, root), request.patience_s)
        self.was_started = False
        ending.callback(self.child.close)

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except NotPassed as error:
            self.stop(error.verdict, str(error))

    def stop(self, verdict: str, reason: str) -> None:
        """End its test. What it allocated is freed at once, since someone may need it."""
        self.result.add(verdict, reason)
        if self.was_started and not self.child.is_closed:
            with contextlib.suppress(NotPassed):
                self.record.after = self.child.ask(Subject.state)
        self.child.close()


class _NodeRun:
    def __init__(self, node: NodeGpus, gpus: list[_Gpu], request: Request, root: str) -> None:
        self._node, self._gpus, self._request, self._root = node, gpus, request, root

    def test(self) -> None:
        self._open_and_start()
        # One at a time, since GPUs share links, and their launches would share CPUs.
        for gpu in self._gpus:
            if gpu in self._still_free():
                self._measure(gpu)
        self._stress()
        self._at_once(Subject.release, self._still_free())
        self._copy_between(self._still_free())
        for gpu, state in self._at_once(Subject.state, self._still_free()):
            gpu.record.after = state

    def _open_and_start(self) -> None:
        for gpu, state in self._at_once(Subject.open, self._gpus):
            gpu.record.before = state
        free = self._still_free()
        for gpu in free:
            gpu.was_started = True
        for gpu, found in self._at_once(Subject.start, free):
            gpu.result.measurements = found

    def _measure(self, gpu: _Gpu) -> None:
        tree, pci = Folder(self._root or "/"), gpu.result.measurements.pci
        usable = CpuSet.of(os.sched_getaffinity(0)) - _exclusive_cpus(tree)
        if not usable:
            gpu.stop(UNKNOWN, "pods hold every CPU from which it could be tested")
            return
        local = gpu_locality.cpus_near(tree, [pci]) if pci else CpuSet()
        near = max(usable & local or usable)
        far = max(usable & gpu_locality.cpus_farthest_from(tree, local), default=None)
        cpus = Cpus(list(usable), near, near in local if local else None, far)
        step = partial(Subject.measure, cpus=cpus, seconds=self._request.launch_s)
        with gpu.noting_failure():
            gpu.result.measurements = gpu.child.ask(step)

    def _stress(self) -> None:
        end = time.monotonic() + self._request.stress_s
        while gpus := self._still_free():
            step = partial(Subject.stress, seconds=min(_BETWEEN_LOOKS_S, end - time.monotonic()))
            for gpu, found in self._at_once(step, gpus):
                gpu.result.measurements = found
            if time.monotonic() >= end:
                return

    def _copy_between(self, gpus: list[_Gpu]) -> None:
        """Copy from each GPU to each other one. The first failure ends these copies."""
        if len(gpus) < 2:
            return
        peers = Peers([gpu.uuid for gpu in gpus], self._request.ptx, self._root)
        child = Child(peers, self._request.patience_s)
        at_work: dict[_Gpu, str] = {}  # with what a failure would be about
        try:
            for gpu in gpus:
                at_work = {gpu: "before the copies to its peers"}
                child.ask(partial(Peers.join, uuid=gpu.uuid))
            for sender in gpus:
                if self._still_free() != gpus:
                    at_work = {}
                    raise NotPassed(UNKNOWN, "a GPU has been given away")
                for receiver in [gpu for gpu in gpus if gpu is not sender]:
                    at_work = {
                        sender: f"in a copy to {receiver.uuid}",
                        receiver: f"in a copy from {sender.uuid}",
                    }
                    copy = partial(Peers.copy, sender=sender.uuid, receiver=receiver.uuid)
                    sender.result.measurements.to_peers_gb_s[receiver.uuid] = child.ask(copy)
        except NotPassed as error:
            child.close()
            for gpu in gpus:
                if gpu in at_work:
                    gpu.stop(error.verdict, f"{at_work[gpu]}: {error}")
                elif gpu.result.verdict == PASS:
                    gpu.stop(UNKNOWN, "its copies to peers ended early, because of another GPU")
        finally:
            child.close()
        for gpu in gpus:
            found = gpu.result.measurements
            # With a GPU left out, the fastest peer may be that one.
            if len(found.to_peers_gb_s) == len(self._gpus) - 1:
                found.to_fastest_peer_gb_s = max(found.to_peers_gb_s.values())

    def _still_free(self) -> list[_Gpu]:
        """Stop the tests of GPUs that a pod or a job now holds, and return the rest."""
        _require_a_reader()
        holders = self._node.holders()
        for gpu in self._gpus:
            if gpu.uuid in holders and gpu.result.verdict == PASS:
                gpu.stop(*holders[gpu.uuid])
        return [gpu for gpu in self._gpus if gpu.result.verdict == PASS]

    def _at_once(
        self, step: Callable[[Subject], Result], gpus: list[_Gpu]
    ) -> list[tuple[_Gpu, Result]]:
        """Take these GPUs through a step, and return the results of those that came through."""
        answers = [gpu.child.begin(step) for gpu in gpus]
        results = []
        for gpu, answer in zip(gpus, answers):
            with gpu.noting_failure():
                results.append((gpu, answer()))
        return results


def _exclusive_cpus(tree: Folder) -> CpuSet:
    paths = (f"{tree.prefix}{root}/{cpu_checkpoint.FILE_NAME}" for root in kubelet_roots(tree))
    return CpuSet.union(map(cpu_checkpoint.held_by_pods, paths))


def _require_a_reader() -> None:
    """A burn-in must not go on for hours after its connection has gone."""
    output = select.poll()
    output.register(1, select.POLLERR | select.POLLHUP)
    if output.poll(0):
        raise NodetuneError("nobody is left to read the result")
