"""The workload of `bench` that feeds a real GPU."""

from __future__ import annotations

from functools import partial

from nodetune.model.errors import NodetuneError
from nodetune.node.bench import tier_benchmark
from nodetune.node.bench.layout import MAIN_PAIRING
from nodetune.node.bench.rows import BenchRow
from nodetune.node.bench.workloads import BenchWorkload, Window
from nodetune.node.function import node_function
from nodetune.node.gpu.selftest import free_gpu
from nodetune.node.gpu.selftest.holders import NoDriver
from nodetune.node.gpu.selftest.subject import Subject

WORKLOAD = "gpu-feed"
_WARM_UP_S = 0.2


@node_function(takes_s=900)
def bench(ptx: str, quick: bool, root: str = "") -> list[BenchRow]:
    """Return a row for each arm, or none where there is no GPU to use."""
    try:
        with free_gpu.started(ptx, root) as lent:
            if not lent:
                return []
    except NoDriver:
        return []
    known = {WORKLOAD: BenchWorkload("% busy", partial(_feed, ptx, root))}
    cases = tier_benchmark.main_arms(WORKLOAD, MAIN_PAIRING)
    return tier_benchmark.compare(cases, known, *((0.65, 3) if quick else (1.5, 5)))


def _feed(ptx: str, root: str, window: Window) -> float:
    with free_gpu.started(ptx, root) as lent:
        if not lent:
            raise NodetuneError("no GPU is free any more")
        _, child = lent
        child.ask(partial(Subject.feed, seconds=_WARM_UP_S))
        with window.measuring():
            return child.ask(partial(Subject.feed, seconds=window.seconds))
