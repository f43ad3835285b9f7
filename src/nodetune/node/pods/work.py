"""A node's work: what a restart, a reboot or a move of the host's CPUs could disturb.

Every step that can disturb work asks this one list. Pods, Slurm jobs, other runtimes' containers
and processes that compute on a GPU are work. The daemons that a drain leaves behind are not.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from nodetune.model.changes import Disturbs
from nodetune.model.errors import NodetuneError
from nodetune.model.gpu_rule import is_gpu
from nodetune.model.pod import is_static, uid_above, uid_of_cgroup
from nodetune.model.snapshot import to_text
from nodetune.node.linux import processes, slurm
from nodetune.node.linux.tree import Tree
from nodetune.node.pods.cgroups import ROOT, pod_cgroups
from nodetune.node.pods.container import Container, containers
from nodetune.node.pods.gpu_allocations import PCI_DEVICES, GpuAllocations, pci_kind

POD, SLURM_JOB, CONTAINER, GPU_PROCESS = "pod", "Slurm job", "container", "GPU process"
UNKNOWN = "unknown work"
# The DaemonSet controller puts both on its pods. A StatefulSet's have only the first.
DAEMON_SET_LABELS = ("controller-revision-hash", "pod-template-generation")

_OWN_PODS = "/run/nodetune-session-*/pod-uid"
_CONTAINER_CGROUP = re.compile(
    r"(?!.*-conmon-)(?:[\w-]+-)?([0-9a-f]{12})[0-9a-f]{52}(?:\.scope)?"
    r"|(?:docker|libpod(?!-conmon)|nerdctl|machine|apptainer|singularity)-(.+)\.scope"
    r"|lxc\.payload\.(.+)|systemd-nspawn@(.+)\.service"
)
_HOLDS_CGROUPS = re.compile(r"(?!.*kubepods).*\.(slice|service)|docker|libpod_parent")
_CONTAINERD_TASKS = "/run/containerd/io.containerd.runtime.v2.task/*/*"
# CUDA makes no context without this module, and each context holds a reference to it.
_CUDA_MODULE = "/sys/module/nvidia_uvm"
_AMD_PROCESSES = "/sys/class/kfd/kfd/proc"
# It keeps a context while it has no client, and its clients are listed by themselves.
_MPS_SERVER = "nvidia-cuda-mps"
_MOST_NAMED = 5


class Programs(Protocol):
    """What only a running node's programs can tell. Each method may raise NodetuneError."""

    def daemon_set_sandboxes(self) -> set[str]: ...

    def cuda_processes(self) -> set[str]: ...


@dataclass(frozen=True)
class Workload:
    kind: str
    id: str  # a pod's UID
    name: str
    holds_gpu: bool = True  # or may; only of a pod can the node tell that it does not

    def __str__(self) -> str:
        if self.kind == UNKNOWN:
            return f"{UNKNOWN} ({self.name})"
        return f"the {'GPU ' * (self.kind == POD and self.holds_gpu)}{self.kind} {self.name}"


@dataclass(frozen=True)
class Work:
    workloads: list[Workload] = field(default_factory=list)
    pods: list[str] = field(default_factory=list)  # every running pod but ours, daemons included
    own: list[str] = field(default_factory=list)  # the pods that nodetune's runs made, or run in
    # Set where the node has GPUs and a checkpoint is damaged. Its pods then count as holders.
    gpu_problem: str | None = None

    @classmethod
    def read(cls, tree: Tree, programs: Programs | None = None) -> Work:
        """Read a node's work. Whatever `programs` would have to rule out counts as work."""
        on_gpus, unknown = _gpu_processes(tree, programs)
        pods = _Pods(tree, programs, computing=set(map(uid_above, on_gpus.values())))
        workloads = [*pods.workloads(), *_slurm_jobs(tree), *_other_containers(tree), *unknown]
        for pid, cgroup in on_gpus.items():
            if uid_above(cgroup) not in pods.running and slurm.SCOPE not in cgroup:
                name = f"{pid} ({_text(tree, f'/proc/{pid}/comm') or 'unnamed'})"
                workloads.append(Workload(GPU_PROCESS, pid, name))
        return cls(workloads, sorted(pods.running), sorted(pods.own), pods.gpu_problem)

    @classmethod
    def load(cls, stored: dict[str, Any]) -> Work:
        """The reverse of `asdict`."""
        workloads = [Workload(**each) for each in stored.get("workloads", [])]
        return cls(**{**stored, "workloads": workloads})

    @property
    def with_gpu(self) -> list[str]:
        """The UIDs of the pods that hold a GPU, or may."""
        return [each.id for each in self.workloads if each.kind == POD and each.holds_gpu]

    @property
    def outside_pods(self) -> list[Workload]:
        """The work that no drain moves, and that consent to evict pods does not cover."""
        return [each for each in self.workloads if each.kind != POD]

    def in_the_way_of_a_reboot(self, *, evict_pods: bool) -> list[Workload]:
        return self.outside_pods if evict_pods else self.disturbed_by(Disturbs.NODE)

    def disturbed_by(self, disturbs: Disturbs) -> list[Workload]:
        """Return the work in the way of a step. With none, the step may go ahead."""
        if disturbs == Disturbs.NOTHING:
            return []
        if disturbs == Disturbs.SERVICE:
            return [each for each in self.workloads if each.holds_gpu]
        return self.workloads

    def describe(self, workloads: list[Workload]) -> str:
        """Name the first few of these workloads."""
        text = ", ".join(map(str, workloads[:_MOST_NAMED]))
        if len(workloads) > _MOST_NAMED:
            text += f" and {len(workloads) - _MOST_NAMED} more"
        if self.gpu_problem and any(each.kind == POD for each in workloads):
            text += f" (every pod counts as a GPU pod: {self.gpu_problem})"
        return text

    def require_free(self, what: str) -> None:
        if self.workloads:
            raise NodetuneError(
                f"{what} would disturb {self.describe(self.workloads)}", hint="drain the node first"
            )


class _Pods:
    """The running pods, and which of them are work."""

    def __init__(self, tree: Tree, programs: Programs | None, computing: set[str | None]) -> None:
        self._programs = programs
        allocations = GpuAllocations(tree)
        self._containers = list(containers(tree))
        self.own = {uid for path in tree.glob(_OWN_PODS) for uid in _text(tree, path).split()}
        self.running: set[str] = set()
        for cgroup in pod_cgroups(lambda parent: tree.names(f"{ROOT}/{parent}")):
            uid = uid_of_cgroup(cgroup)
            # A GPU pod counts from the moment it has a cgroup, before anything runs there.
            if uid and (allocations.gpus_of(uid) or not _is_empty(tree, f"{ROOT}/{cgroup}")):
                self.running.add(uid)
        self._with_gpu = {
            uid for uid in self.running if uid in computing or allocations.gpus_of(uid)
        }
        for container in self._containers:
            if allocations.gpus_of(container.pod_uid, container.gpu_request):
                self._with_gpu.add(container.pod_uid)
        self.running -= self.own - self._with_gpu
        unclear = self.running and allocations.problem and _has_gpus(tree)
        self.gpu_problem = allocations.problem if unclear else None

    def workloads(self) -> Iterator[Workload]:
        # A damaged checkpoint may hide a GPU that a daemon was given.
        daemons = set() if self.gpu_problem else self._daemons()
        names = {container.pod_uid: container.pod_name for container in self._containers}
        for uid in sorted(self.running - daemons):
            holds_gpu = uid in self._with_gpu or bool(self.gpu_problem)
            yield Workload(POD, uid, names.get(uid) or uid, holds_gpu)

    def _daemons(self) -> set[str]:
        """Return the static pods and those of DaemonSets, but for any that holds a GPU."""
        without_gpu = self.running - self._with_gpu
        static = set(filter(is_static, without_gpu))
        others = without_gpu - static
        sandboxes = [c for c in self._containers if c.is_sandbox and c.pod_uid in others]
        return static | {sandbox.pod_uid for sandbox in self._of_daemon_sets(sandboxes)}

    def _of_daemon_sets(self, sandboxes: list[Container]) -> list[Container]:
        listed: set[str] = set()
        if self._programs and any(sandbox.labels is None for sandbox in sandboxes):
            try:
                listed = self._programs.daemon_set_sandboxes()
            except NodetuneError:  # they all count as work, then
                listed = set()
        return [
            sandbox
            for sandbox in sandboxes
            if sandbox.id in listed or (sandbox.labels or {}).keys() >= set(DAEMON_SET_LABELS)
        ]


def _slurm_jobs(tree: Tree) -> list[Workload]:
    try:
        return [Workload(SLURM_JOB, job, job) for job in slurm.running_jobs(tree)]
    except NodetuneError as error:
        return [Workload(UNKNOWN, "slurm", str(error))]


def _other_containers(tree: Tree) -> list[Workload]:
    """Return the containers and virtual machines that are no pod's."""
    names = set(container_cgroups(tree).values())
    for task in tree.glob(_CONTAINERD_TASKS):
        *_, namespace, name = task.split("/")
        if namespace != "k8s.io":
            names.add(name[:12] if _CONTAINER_CGROUP.fullmatch(name) else name)
    return [Workload(CONTAINER, name, name) for name in sorted(names)]


def container_cgroups(tree: Tree, parent: str = "") -> dict[str, str]:
    """Return the name of each container that is no pod's, by its cgroup below the root."""
    found = {}
    for name in tree.names(f"{ROOT}/{parent}"):
        match = _CONTAINER_CGROUP.fullmatch(name)
        if match or _is_a_runtimes_scope(tree, name):
            if not _is_empty(tree, f"{ROOT}/{parent}{name}"):
                found[parent + name] = next(filter(None, match.groups())) if match else name
        elif _HOLDS_CGROUPS.fullmatch(name):
            found |= container_cgroups(tree, f"{parent}{name}/")
    return found


def _is_a_runtimes_scope(tree: Tree, unit: str) -> bool:
    """Whatever a runtime calls a container's scope, it has systemd delegate that to it."""
    if not unit.endswith(".scope") or slurm.holds_jobs(unit) or "-conmon-" in unit:
        return False
    return "Delegate=yes" in _text(tree, f"/run/systemd/transient/{unit}")


def _gpu_processes(tree: Tree, programs: Programs | None) -> tuple[dict[str, str], list[Workload]]:
    """Return the cgroup of each process with a compute context, and why some may be missing."""
    pids, unknown = set(tree.names(_AMD_PROCESSES)), []
    if tree.names(_CUDA_MODULE) and _text(tree, f"{_CUDA_MODULE}/refcnt") != "0":
        try:
            if programs is None:
                raise NodetuneError("the driver was not asked")
            pids |= programs.cuda_processes()
        except NodetuneError as error:
            unknown.append(Workload(UNKNOWN, "cuda", f"CUDA is in use, and {error}"))
    computing = (pid for pid in sorted(pids) if _text(tree, f"/proc/{pid}/comm") != _MPS_SERVER)
    return {pid: _cgroups_of(tree, pid) for pid in computing}, unknown


def _cgroups_of(tree: Tree, pid: str) -> str:
    """Return its path in each hierarchy, joined, since under v1 only some of them name its pod."""
    return "".join(processes.parse_cgroups(_text(tree, f"/proc/{pid}/cgroup")).values())


def _is_empty(tree: Tree, cgroup: str) -> bool:
    return "populated 0" in _text(tree, f"{cgroup}/cgroup.events")


def _has_gpus(tree: Tree) -> bool:
    return any(is_gpu(*pci_kind(tree, device)) for device in tree.glob(f"{PCI_DEVICES}/*"))


def _text(tree: Tree, path: str) -> str:
    return to_text(tree.read(path) or b"").strip()
