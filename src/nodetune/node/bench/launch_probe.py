"""The launch probe of `verify`: one CPU feeds a GPU, alone and then beside batch load."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import NodetuneError
from nodetune.node.bench.contention import Contention
from nodetune.node.bench.layout import MAIN_PAIRING, MOST_NEIGHBOURS, Case, arm_of, lay_out
from nodetune.node.bench.neighbours import SPIN
from nodetune.node.function import node_function
from nodetune.node.gpu.selftest import free_gpu
from nodetune.node.gpu.selftest.results import Launches
from nodetune.node.gpu.selftest.subject import Subject
from nodetune.node.kubelet import cpu_checkpoint
from nodetune.node.linux.tree import Folder
from nodetune.node.pods import gpu_locality

_SECONDS = 3


@dataclass(frozen=True)
class LaunchProbe:
    gpu: str
    cpu: int
    alone: Launches
    critical: Launches  # beside batch load, with the weights that the agent gives pods now
    control: Launches  # beside the same load, with the kubelet's weights


@node_function(takes_s=420)
def probe(
    ptx: str, cpus: str, checkpoint: str, tier_mode: str | None, node_cpus: int, root: str = ""
) -> LaunchProbe | None:
    """Measure on the one of `cpus` that is nearest to a free GPU. None: no GPU is free."""
    with free_gpu.started(ptx, root) as lent:
        if not lent:
            return None
        gpu, child = lent
        if not (free := CpuSet.parse(cpus) - cpu_checkpoint.held_by_pods(checkpoint)):
            raise NodetuneError("tenants hold every CPU that it could measure")
        near = gpu_locality.cpus_near(Folder(root or "/"), [gpu.pci or gpu.uuid])
        cpu = max(free & near or free)
        case = Case("launches", MAIN_PAIRING, arm_of(tier_mode), MOST_NEIGHBOURS, scale=node_cpus)
        tiered, stock = lay_out(case, [cpu]), lay_out(case._replace(arm=arm_of(None)), [cpu])
        measured = []
        with Contention([cpu]) as cgroups:
            cgroups.arrange(tiered)
            cgroups.add_neighbours(SPIN)
            cgroups.join_workload(child.pid)
            for groups, load in ((tiered, None), (tiered, SPIN), (stock, SPIN)):
                cgroups.arrange(groups, load)
                measured.append(child.ask(partial(Subject.launches, cpu=cpu, seconds=_SECONDS)))
            cgroups.arrange(tiered)
    return LaunchProbe(gpu.uuid, cpu, *measured)
