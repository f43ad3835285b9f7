"""Lends one free GPU to a measurement of the host, which is not a test of the GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from nodetune.model.errors import NodetuneError
from nodetune.node.gpu.selftest.child import Child
from nodetune.node.gpu.selftest.holders import NodeGpus
from nodetune.node.gpu.selftest.results import FAIL, GpuMeasurements, NotPassed
from nodetune.node.gpu.selftest.subject import Subject

_PATIENCE_S = 60


@contextlib.contextmanager
def started(ptx: str, root: str = "") -> Iterator[tuple[GpuMeasurements, Child[Subject]] | None]:
    """Yield the first free GPU that can run the kernels, with a context on it, or else None.

    Its child process is in the caller's cgroup. Raises NoDriver, or NodetuneError for a fault.
    """
    with contextlib.closing(NodeGpus(root)) as node:
        holders = node.holders()
        for gpu in [gpu for gpu in node.gpus if gpu.uuid not in holders]:
            with contextlib.closing(Child(Subject(gpu, ptx, root), _PATIENCE_S)) as child:
                if _starts(gpu, child):
                    yield gpu, child
                    return
    yield None


def _starts(gpu: GpuMeasurements, child: Child[Subject]) -> bool:
    try:
        child.ask(Subject.open)
        child.ask(Subject.start)
    except NotPassed as error:
        if error.verdict == FAIL:
            raise NodetuneError(f"GPU {gpu.uuid}: {error}") from None
        return False
    return True
