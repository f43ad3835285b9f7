"""What a drain must know about a node's pods. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightkube.utils.quantity import parse_quantity

from nodetune.model.kubelet import GPU_RESOURCE, reserved_millicpus
from nodetune.model.platform import Platform


@dataclass(frozen=True)
class Tenant:
    namespace: str
    name: str
    millicpus: int
    uid: str = ""
    has_gpu: bool = False
    owner: str | None = None  # the kind of its controller
    exclusive_cpus: tuple[int, ...] = ()  # what each container would get to itself

    @classmethod
    def read(cls, pod: Mapping[str, Any]) -> "Tenant":
        metadata, spec = pod["metadata"], pod["spec"]
        containers = [*spec.get("initContainers", []), *spec["containers"]]
        limits = [name for c in containers for name in c.get("resources", {}).get("limits", {})]
        owners = [o["kind"] for o in metadata.get("ownerReferences", []) if o.get("controller")]
        guaranteed = pod.get("status", {}).get("qosClass") == "Guaranteed"
        whole = [m // 1000 for m in map(_millicpus, containers) if guaranteed and m % 1000 == 0]
        return cls(
            metadata["namespace"],
            metadata["name"],
            _pod_millicpus(spec),
            metadata["uid"],
            # A claim's kind of device is in another object, and mistaking a GPU costs a job.
            any(map(GPU_RESOURCE.search, limits)) or bool(spec.get("resourceClaims")),
            next(iter(owners), None),  # a static pod's is its Node
            tuple(whole),
        )

    @property
    def stays(self) -> bool:
        """Static pods and those of DaemonSets would only come straight back."""
        return self.owner in ("Node", "DaemonSet")

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def names(pods: list[Tenant], most: int = 10) -> str:
    return ", ".join(map(str, pods[:most])) + (
        f" and {len(pods) - most} more" if pods[most:] else ""
    )


def misfit(pods: list[Tenant], before: Platform, after: Platform) -> str | None:
    """Why the pods that a node has now would not all be admitted once it is changed."""
    room = allocatable_millicpus(after)
    asked = sum(pod.millicpus for pod in pods)
    if room < min(asked, allocatable_millicpus(before)):
        largest = sorted((pod for pod in pods if pod.millicpus), key=lambda pod: -pod.millicpus)
        return (
            f"its pods would no longer fit: {names(largest)} request {asked / 1000:g} CPUs, "
            f"and {room / 1000:g} would be allocatable"
        )
    threads = max(len(core.cpus) for core in after.machine.cores)
    options = (after.kubelet and after.kubelet.settings().get("cpuManagerPolicyOptions")) or {}
    split = [pod for pod in pods if any(count % threads for count in pod.exclusive_cpus)]
    if split and str(options.get("full-pcpus-only")).lower() == "true":
        return (
            f"its pods would no longer fit: full-pcpus-only rejects {names(split)}, "
            "for asking for part of a core"
        )
    return None


def allocatable_millicpus(node: Platform) -> int:
    reserved = reserved_millicpus(node.kubelet.settings()) if node.kubelet else 0
    return 1000 * len(node.machine.online) - reserved


def _pod_millicpus(spec: Mapping[str, Any]) -> int:
    """Init containers run one at a time, beside the sidecars that started before them."""
    sidecars = peak = 0
    for container in spec.get("initContainers", []):
        peak = max(peak, sidecars + _millicpus(container))
        sidecars += _millicpus(container) if container.get("restartPolicy") == "Always" else 0
    by_containers = max(peak, sidecars + sum(map(_millicpus, spec["containers"])))
    overhead = _millicpus({"resources": {"requests": spec.get("overhead", {})}})
    return (_millicpus(spec) or by_containers) + overhead


def _millicpus(holder: Mapping[str, Any]) -> int:
    return int(
        1000 * (parse_quantity(holder.get("resources", {}).get("requests", {}).get("cpu")) or 0)
    )
