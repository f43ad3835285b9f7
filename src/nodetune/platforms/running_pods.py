"""The pods that a restart or a reboot would disturb."""

from __future__ import annotations

from dataclasses import dataclass, field

from nodetune.model.gpu import is_gpu
from nodetune.model.pod import OWN_PODS, uid_of_cgroup
from nodetune.model.snapshot import to_text
from nodetune.model.tree import Tree
from nodetune.platforms.container import containers
from nodetune.platforms.gpu_allocations import GpuAllocations

# Guaranteed pods are one level above the others, and a cgroupRoot adds a level.
_POD_CGROUPS = [
    f"/sys/fs/cgroup/{root}*kubepods*/{qos}*pod*" for root in ("", "*/") for qos in ("", "*/")
]


@dataclass(frozen=True)
class RunningPods:
    uids: list[str] = field(default_factory=list)
    with_gpu: list[str] = field(default_factory=list)
    # Set where the node has GPUs and their holders are unknown. Every pod then counts as one.
    gpu_problem: str | None = None

    @classmethod
    def read(cls, tree: Tree) -> RunningPods:
        allocations, running, with_gpu = GpuAllocations(tree), set(), set()
        for cgroup in (path for pattern in _POD_CGROUPS for path in tree.glob(pattern)):
            if uid := uid_of_cgroup(cgroup):
                # A GPU pod counts from the moment it has a cgroup, before anything runs there.
                if allocations.gpus_of(uid):
                    with_gpu.add(uid)
                elif b"populated 0" not in (tree.read(f"{cgroup}/cgroup.events") or b""):
                    running.add(uid)
        found = list(containers(tree))
        with_gpu |= running & {
            c.pod_uid for c in found if allocations.gpus_of(c.pod_uid, c.gpu_request)
        }
        own = {c.pod_uid for c in found if c.annotation("sandbox-name").startswith(OWN_PODS)}
        uids = sorted((running - own) | with_gpu)
        if uids and allocations.problem and _has_gpus(tree):
            return cls(uids, uids, allocations.problem)
        return cls(uids, sorted(with_gpu))

    def disturbed_by(self, disturbs: str) -> list[str]:
        """Return the pods in the way of a change that disturbs "pods", "gpu-pods" or nothing."""
        return {"pods": self.uids, "gpu-pods": self.with_gpu, "": []}[disturbs]


def _has_gpus(tree: Tree) -> bool:
    def value(path: str) -> str:
        return to_text(tree.read(path) or b"").strip()

    return any(
        is_gpu(value(f"{device}/class"), value(f"{device}/vendor"))
        for device in tree.glob("/sys/bus/pci/devices/*")
    )
