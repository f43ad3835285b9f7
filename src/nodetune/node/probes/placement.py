"""Which CPUs the pods' containers may use, and the limits that are set above the pods."""

from __future__ import annotations

import glob
import os
import time
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from nodetune.model.cpuset import CpuSet
from nodetune.model.pod import uid_of_cgroup
from nodetune.node.kubelet import cpu_checkpoint
from nodetune.node.linux import files
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.cgroups import ROOT, Cgroups
from nodetune.node.pods.container import Container, containers
from nodetune.node.probes.threads import affinity

# The CPU manager takes newly exclusive CPUs from other containers at its next pass, every 10 s.
_RECONCILE_PATIENCE_S = 15
_POLL_S = 1
# How to tell a sandbox or its monitor under a runtime whose state we cannot read.
_SANDBOX_PROCESSES = {"pause", "conmon"}

# A cgroup above the pods: the text of its limit files, and its throttled periods.
Ancestor = TypedDict(
    "Ancestor",
    {
        "cpu.max": str,
        "cpu.idle": str,
        "cpu.uclamp.max": str,
        "cpuset.cpus": str,
        "nr_throttled": int,
    },
)


class Overlap(TypedDict):
    name: str  # of a container
    holder: str  # the pod whose exclusive CPUs it may run on
    cpus: str


class ContainerCpus(NamedTuple):
    pod_cgroup: str
    name: str
    cpuset: CpuSet  # empty where it cannot be read
    affinity: CpuSet  # of all its threads together
    container: Container | None  # None where the runtime does not know it


def placements(root: str = "") -> Iterator[ContainerCpus]:
    """Yield each running container. Sandboxes are left out: they keep every CPU, and never run."""
    cgroups = Cgroups(root + ROOT)
    known = {container.cgroup: container for container in containers(Folder(root or "/"))}
    for pod in sorted(cgroups.of_pods()):
        for group in _children(cgroups, pod):
            container, cpuset = known.get(group), effective_cpus(cgroups, group)
            threads = cgroups.threads(group)
            is_sandbox = container.is_sandbox if container else _look_like_a_sandbox(threads)
            if not is_sandbox and (allowed := CpuSet.union(map(affinity, threads))):
                name = container.full_name if container else group
                yield ContainerCpus(pod, name, cpuset, allowed, container)


def effective_cpus(cgroups: Cgroups, cgroup: str) -> CpuSet:
    """A cgroup without the cpuset controller has the CPUs of its nearest ancestor with it."""
    while True:
        text = files.read(f"{cgroups.root}/{cgroup}/cpuset.cpus.effective")
        if text or not cgroup or not cgroups.exists(cgroup):
            return CpuSet.parse(text)
        cgroup = os.path.dirname(cgroup)


def exclusive_overlaps(checkpoint: str, root: str = "") -> list[Overlap] | None:
    """The containers that may run on another pod's exclusive CPUs, and that the kubelet leaves so.

    Returns None where the kubelet's checkpoint cannot be read.
    """
    deadline = time.monotonic() + _RECONCILE_PATIENCE_S
    found = _overlaps(checkpoint, root)
    while found and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        again = _overlaps(checkpoint, root)
        found = again and [overlap for overlap in again if overlap in found]
    return found


def ancestors(root: str = "") -> dict[str, Ancestor]:
    """The limit files and throttled periods of each cgroup above the pods, by its path."""
    cgroups = Cgroups(root + ROOT)
    tops = [os.path.basename(path) for path in sorted(glob.glob(f"{cgroups.root}/kubepods*"))]
    classes = [group for top in tops for group in _children(cgroups, top)]
    # The root has these files only inside a cgroup namespace, as on a node that is a container.
    groups = ["", *tops, *(group for group in classes if not uid_of_cgroup(group))]
    return {f"/{group}": _ancestor(cgroups, group) for group in groups}


def _ancestor(cgroups: Cgroups, group: str) -> Ancestor:
    def setting(name: str) -> str:
        return files.read(f"{cgroups.root}/{group}/{name}").strip()

    return {
        "cpu.max": setting("cpu.max"),
        "cpu.idle": setting("cpu.idle"),
        "cpu.uclamp.max": setting("cpu.uclamp.max"),
        "cpuset.cpus": setting("cpuset.cpus"),
        "nr_throttled": cgroups.stat(group).get("nr_throttled", 0),
    }


def is_below(cgroup: str, ancestor: str) -> bool:
    """Whether a pod's cgroup lies under one of the paths that `ancestors` returns."""
    return f"/{cgroup}".startswith(ancestor.rstrip("/") + "/")


def _overlaps(checkpoint: str, root: str) -> list[Overlap] | None:
    found = cpu_checkpoint.parse(files.read(root + checkpoint))
    if found is None:
        return None
    held = found.exclusive
    running = list(placements(root)) if held else []
    # The checkpoint can still list a pod that has ended.
    holders = {
        placed.pod_cgroup: (placed.name.rpartition("/")[0], cpus)
        for placed in running
        if (cpus := held.get(uid_of_cgroup(placed.pod_cgroup) or ""))
    }
    return [
        {"name": placed.name, "holder": holder, "cpus": str(placed.affinity & cpus)}
        for placed in running
        for pod_cgroup, (holder, cpus) in holders.items()
        if pod_cgroup != placed.pod_cgroup and placed.affinity & cpus
    ]


def _children(cgroups: Cgroups, cgroup: str) -> list[str]:
    return [f"{cgroup}/{name}" for name in sorted(cgroups.children(cgroup))]


def _look_like_a_sandbox(threads: list[int]) -> bool:
    return all(files.read(f"/proc/{id}/comm").strip() in _SANDBOX_PROCESSES for id in threads)
