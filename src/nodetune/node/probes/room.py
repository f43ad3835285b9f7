"""Bounds on what the node's pods have requested.

The kubelet evicts tenants to admit a static pod, so a probe starts one only where these leave room.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.function import node_function
from nodetune.node.kubelet.cpu_weights import least_request
from nodetune.node.linux import files
from nodetune.node.pods import listing
from nodetune.node.pods.cgroups import Cgroups
from nodetune.node.pods.container import Container, containers
from nodetune.node.tiers.agent.originals import Originals

_ROUNDING_MILLICPUS = 4
# For memory requests that leave no trace on the node, such as those of init containers.
_MEMORY_MARGIN = 0.1
_UNKNOWN_CONTAINER_SHARE = 0.02


def require(needed: dict[str, int], allocatable: dict[str, int], bound: dict[str, int]) -> None:
    """Raise unless the `needed` "pods", "millicpus" and "memory" are certain to be free.

    What is taken is what the node shows, or what the API server has `bound` to it if that is more.
    """
    cgroups, meminfo = Cgroups(), files.read("/proc/meminfo")
    tenants = cgroups.of_pods()
    originals = Originals(paths.AGENT_ORIGINALS)
    weights = [originals.of(pod, live).weight for pod in tenants if (live := cgroups.read(pod))]
    total = _bytes(meminfo, "MemTotal")
    seen = {
        "pods": len(tenants),
        "millicpus": sum(map(_most_millicpus, weights)),
        "memory": int(sum(_most_memory(container, total) for container in containers())),
    }
    taken = {key: max(amount, bound.get(key, 0)) for key, amount in seen.items()}
    withheld = _MEMORY_MARGIN * total + allocatable["memory_reserved"] + _bytes(meminfo, "Hugetlb")
    for what, wanted, free in (
        ("pods", needed["pods"], allocatable["pods"] - taken["pods"]),
        ("millicpus", needed["millicpus"], allocatable["millicpus"] - taken["millicpus"]),
        ("MiB of memory", needed["memory"] >> 20, int(total - withheld - taken["memory"]) >> 20),
    ):
        if wanted > free:
            raise NodetuneError(
                f"no proven room for the probe's pods: they need {wanted} {what}, "
                f"and only {max(free, 0)} are certain to be free"
            )


@dataclass(frozen=True)
class LeastRequest:
    namespace: str
    name: str
    millicpus: int


@node_function()
def least_requests() -> list[LeastRequest]:
    """Each pod's name, and the least CPU that it can have requested."""
    cgroups, originals = Cgroups(), Originals(paths.AGENT_ORIGINALS)
    settings = ((pod, cgroups.read(pod.cgroup)) for pod in listing.PodFinder().find())
    weights = ((pod, originals.of(pod.cgroup, live).weight) for pod, live in settings if live)
    return [
        LeastRequest(pod.namespace, pod.name, int(1000 * least_request(w))) for pod, w in weights
    ]


def _bytes(meminfo: str, name: str) -> int:
    found = re.search(rf"(?m)^{name}:\s*(\d+)", meminfo)
    return 1024 * int(found[1]) if found else 0


def _most_millicpus(weight: int) -> int:
    # The kubelet rounds down twice: to shares, and then to a weight.
    return int(1000 * least_request(weight + 1)) + _ROUNDING_MILLICPUS


def _most_memory(container: Container, total: int) -> float:
    if container.is_sandbox or "besteffort" in container.pod_cgroup:
        return 0
    # A Burstable container's OOM score is 1000 less its request, in thousandths of the node.
    score = container.spec["process"].get("oomScoreAdj", 0)
    if score > 0:
        return float((1001 - score) * total / 1000)
    limit = container.spec["linux"].get("resources", {}).get("memory", {}).get("limit", 0)
    return float(limit if limit > 0 else _UNKNOWN_CONTAINER_SHARE * total)
