"""Describes a node's pods, and checks that they would still fit after a change."""

import contextlib
import math
from dataclasses import dataclass
from functools import partial

from nodetune.fleet.groups import first
from nodetune.kube import quantities
from nodetune.kube.resources import Raw
from nodetune.model.errors import NodetuneError
from nodetune.model.gpu_rule import holds_gpu
from nodetune.node.knobs.boot.boot_args import huge_pages
from nodetune.node.kubelet.config import reserved_millicpus
from nodetune.node.platform import Platform
from nodetune.planning.kernel_args import after_boot

names = partial(first, most=10)
_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"


@dataclass(frozen=True)
class PodInfo:
    namespace: str
    name: str
    millicpus: int
    uid: str = ""
    has_gpu: bool = False
    owner: str | None = None  # the kind of its controller
    memory: int = 0
    exclusive_cpus: tuple[int, ...] = ()  # what each container would get to itself
    local_data: tuple[str, ...] = ()  # the volumes whose data would be lost with it
    is_being_deleted: bool = False

    @classmethod
    def read(cls, pod: Raw, *, claims_gpu: bool = True) -> "PodInfo":
        """`claims_gpu` says whether its resource claims, if it has any, hold a GPU."""
        metadata, spec = pod["metadata"], pod["spec"]
        containers = [*spec.get("initContainers", []), *spec["containers"]]
        has_gpu_claim = claims_gpu and bool(spec.get("resourceClaims"))
        owners = [o["kind"] for o in metadata.get("ownerReferences", []) if o.get("controller")]
        guaranteed = pod.get("status", {}).get("qosClass") == "Guaranteed"
        cpus = [quantities.request(container, "cpu") for container in containers]
        whole = [int(count) for count in cpus if guaranteed and count % 1 == 0]
        return cls(
            metadata["namespace"],
            metadata["name"],
            int(1000 * quantities.pod_request(spec, "cpu")),
            metadata["uid"],
            has_gpu_claim or any(map(_has_gpu_limit, containers)),
            next(iter(owners), None),  # a static pod's is its Node
            int(quantities.pod_request(spec, "memory")),
            tuple(whole),
            _local_data(pod),
            "deletionTimestamp" in metadata,
        )

    @property
    def stays(self) -> bool:
        """Whether a drain leaves it: a static or DaemonSet pod would come straight back."""
        return self.owner in ("Node", "DaemonSet")

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def _has_gpu_limit(container: Raw) -> bool:
    limits = container.get("resources", {}).get("limits", {})
    return any(holds_gpu(name) and quantities.amount(amount) for name, amount in limits.items())


def _local_data(pod: Raw) -> tuple[str, ...]:
    """Return the volumes on disk that are deleted with a pod, but for those it can do without."""
    annotations = pod["metadata"].get("annotations", {})
    if annotations.get(_SAFE_TO_EVICT) == "true":
        return ()
    dispensable = annotations.get(f"{_SAFE_TO_EVICT}-local-volumes", "").split(",")
    found = []
    for volume in pod["spec"].get("volumes", []):
        # An emptyDir with a medium is in memory or in huge pages.
        on_disk = "emptyDir" in volume and not volume["emptyDir"].get("medium")
        if (on_disk or "ephemeral" in volume) and volume["name"] not in dispensable:
            found.append(volume["name"])
    return tuple(found)


def fit_problem(pods: list[PodInfo], before: Platform, after: Platform) -> str | None:
    """Return why the node's pods would not all be admitted once it is changed, if so."""
    room = allocatable_after_boot(after)
    asked = sum(pod.millicpus for pod in pods)
    if room < min(asked, allocatable_millicpus(before)):
        largest = sorted((pod for pod in pods if pod.millicpus), key=lambda pod: -pod.millicpus)
        return (
            f"its pods would no longer fit: {names(largest)} request {asked / 1000:g} CPUs, "
            f"and {room / 1000:g} would be allocatable"
        )
    memory, needed = _memory_outside_huge_pages(after), sum(pod.memory for pod in pods)
    if memory < min(needed, _memory_outside_huge_pages(before)):
        largest = sorted((pod for pod in pods if pod.memory), key=lambda pod: -pod.memory)
        return (
            f"its pods would no longer fit: {names(largest)} request {needed >> 20} MiB, "
            f"and huge pages would leave {int(memory) >> 20} MiB"
        )
    threads = max(len(core.cpus) for core in after.machine.cores)
    split = [pod for pod in pods if any(count % threads for count in pod.exclusive_cpus)]
    if split and _needs_whole_cores(after):
        return (
            f"its pods would no longer fit: full-pcpus-only rejects {names(split)}, "
            "for asking for part of a core"
        )
    return None


def loses_cpus(before: Platform, after: Platform) -> bool:
    return allocatable_after_boot(after) < allocatable_millicpus(before)


def allocatable_millicpus(node: Platform) -> int:
    """Return the millicpus left for pods; all of them if the kubelet's settings are unreadable."""
    reserved = 0
    with contextlib.suppress(NodetuneError):
        reserved = reserved_millicpus(node.kubelet.settings()) if node.kubelet else 0
    return 1000 * len(node.machine.online) - reserved


def _needs_whole_cores(node: Platform) -> bool:
    with contextlib.suppress(NodetuneError):
        return bool(node.kubelet and node.kubelet.has_option("full-pcpus-only"))
    return False


def allocatable_after_boot(node: Platform) -> int:
    """Return the allocatable millicpus, less those that the kernel arguments take offline."""
    plan, machine = node.readable_plan, node.machine
    lost = machine.online - after_boot(machine, plan.profile).online if plan else ()
    return allocatable_millicpus(node) - 1000 * len(lost)


def _memory_outside_huge_pages(node: Platform) -> float:
    pages = huge_pages(plan) if (plan := node.readable_plan) else {}
    return 1024 * ((node.memory_kib or math.inf) - sum(kib * n for kib, n in pages.items()))
