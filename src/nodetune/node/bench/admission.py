"""Whether the benchmark may load this node, and which CPUs it must leave alone."""

from __future__ import annotations

from dataclasses import replace

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import NodetuneError
from nodetune.node.linux.reads import Reads
from nodetune.node.linux.tree import Tree
from nodetune.node.platform import Platform
from nodetune.node.pods.live_work import NodePrograms
from nodetune.node.pods.work import POD, SLURM_JOB, Work
from nodetune.node.snapshots.collect import collect

_BENCHMARK = "the benchmark"


def admit(tree: Tree) -> CpuSet:
    """Return the CPUs that pods hold. Raise NodetuneError if the node has work, or cannot tell."""
    node = Platform(collect(tree, Reads(), NodePrograms(tree)))
    node.work.require_free(_BENCHMARK)
    if node.kubelet is None:
        return CpuSet()
    if node.is_running(node.flavour.unit) and not node.kubelet.checkpoint_policy():
        raise NodetuneError(
            f"cannot read {node.kubelet.checkpoint_path}, so the CPUs that pods hold are unknown"
        )
    return CpuSet.union(node.kubelet.exclusive_cpus().values())


def require_nothing_scheduled(tree: Tree) -> None:
    """Raise NodetuneError if a scheduler has sent work. Any other may be the measured command's."""
    work = Work.read(tree, NodePrograms(tree))
    scheduled = [each for each in work.workloads if each.kind in (POD, SLURM_JOB)]
    replace(work, workloads=scheduled).require_free(_BENCHMARK)
