"""Reads what the placement policy needs from a node, and how far a pod is from its GPUs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from nodetune.model.cpuset import CpuSet
from nodetune.model.pod import Pod
from nodetune.model.tiers import BATCH, CRITICAL
from nodetune.node.kubelet import cpu_checkpoint
from nodetune.node.kubelet.cpu_weights import least_request
from nodetune.node.linux import cgroup_files, files, processes
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.cgroups import ROOT, online_cpus
from nodetune.node.pods.gpu_allocations import kubelet_roots
from nodetune.node.pods.gpu_locality import cpus_near
from nodetune.node.tiers.policy.placement import Candidate, Placement, Pool, placements

# A pod is far once this share of its CPU time or memory is, unless that is next to nothing.
_FAR_SHARE, _LEAST_BYTES = 0.25, 64 << 20


class Locality:
    """Keeps what it has read until `forget`, since the runtime waits for the agent's answers."""

    def __init__(self, reserved: CpuSet, root: str = "") -> None:
        self._reserved, self._root, self._tree = reserved, root, Folder(root or "/")
        self._checkpoints: list[str] = []
        self._checkpoint = ""
        self._near: dict[tuple[str, ...], CpuSet] = {}
        self._limits: dict[str, float | None] = {}
        self.online = CpuSet()
        self.pool: Pool | None = None
        self.forget()

    def forget(self) -> None:
        roots = kubelet_roots(self._tree)
        self._checkpoints = [f"{self._root}{root}/{cpu_checkpoint.FILE_NAME}" for root in roots]
        self.online = online_cpus(self._root)
        self._near = {names: cpus for names, cpus in self._near.items() if cpus}
        self._limits, self._checkpoint, self.pool = {}, "", None
        self.read_pool()

    def read_pool(self) -> bool:
        """Read the CPU manager's checkpoint, and return whether it has changed."""
        before, self._checkpoint = (
            self._checkpoint,
            files.read(max(self._checkpoints, key=_written_at)),
        )
        if self._checkpoint != before:
            self.pool = self._parse_pool()
        return self._checkpoint != before

    def is_exclusive(self, uid: str) -> bool:
        # The checkpoint names no other pods, in any of its versions.
        return uid in self._checkpoint

    def placements(self, pods: Iterable[tuple[Pod, str, int]]) -> dict[str, Placement]:
        """Return placements by cgroup. Each pod comes with its tier and the kubelet's weight."""
        candidates = {
            pod.cgroup: Candidate(
                tier,
                least_request(weight),
                self._limit(pod.cgroup),
                self.near(pod),
                self.is_exclusive(pod.uid),
            )
            for pod, tier, weight in pods
            if can_be_placed(pod, tier)
        }
        return placements(candidates, self.pool)

    def near(self, pod: Pod) -> CpuSet | None:
        """Return the CPUs near its GPUs: None if it has no GPU, and empty if they are unknown."""
        if not pod.has_gpu:
            return None
        if (names := tuple(pod.gpus)) not in self._near:
            self._near[names] = cpus_near(self._tree, names)
        return self._near[names]

    def distance_warning(self, pod: Pod, ran: Mapping[int, int]) -> str | None:
        """Say what is far from the pod's GPUs. `ran` is each thread's recent CPU time."""
        near = self.near(pod)
        if not near or self.online <= near:
            return None
        far_ns = sum(ns for thread, ns in ran.items() if _ran_outside(thread, near))
        sizes = self._memory_by_node(pod)
        far_bytes = sum(size for node, size in sizes.items() if self._is_far(node, near))
        found = []
        if far_ns and (share := far_ns / sum(ran.values())) >= _FAR_SHARE:
            found.append(f"{share:.0%} of its CPU time")
        if far_bytes >= _LEAST_BYTES and (share := far_bytes / sum(sizes.values())) >= _FAR_SHARE:
            found.append(f"{share:.0%} of its memory")
        text = f"has {' and '.join(found)} far from its GPUs, which are near CPUs {near}"
        return text if found else None

    def _parse_pool(self) -> Pool | None:
        checkpoint = cpu_checkpoint.parse(self._checkpoint)
        if checkpoint and checkpoint.policy == "none":
            return Pool(self.online, CpuSet(), can_shrink=False)
        if checkpoint is None or checkpoint.shared is None:
            return None
        cpus = checkpoint.shared & self.online
        return Pool(cpus, cpus & self._reserved, can_shrink=True)

    def _limit(self, cgroup: str) -> float | None:
        if cgroup not in self._limits:
            self._limits[cgroup] = cgroup_files.cpu_limit(f"{self._root}{ROOT}/{cgroup}")
        return self._limits[cgroup]

    def _memory_by_node(self, pod: Pod) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for line in files.read(f"{self._root}{ROOT}/{pod.cgroup}/memory.numa_stat").splitlines():
            # Loaders pass their batches on in shared memory. Cached files may be anyone's.
            if line.startswith(("anon ", "shmem ")):
                for node, size in re.findall(r"N(\d+)=(\d+)", line):
                    sizes[node] = sizes.get(node, 0) + int(size)
        return sizes

    def _is_far(self, node: str, near: CpuSet) -> bool:
        cpus = CpuSet.parse(files.read(f"{self._root}/sys/devices/system/node/node{node}/cpulist"))
        # A node without CPUs can be the GPU's own memory.
        return bool(cpus) and not cpus & near


def can_be_placed(pod: Pod, tier: str) -> bool:
    return tier == BATCH or (tier == CRITICAL and pod.has_gpu)


def _ran_outside(thread: int, cpus: CpuSet) -> bool:
    stat = processes.stat(f"/proc/{thread}")
    return stat is not None and stat.last_cpu not in cpus


def _written_at(path: str) -> float:
    try:
        return os.path.getmtime(path)
    except OSError:
        return 0
