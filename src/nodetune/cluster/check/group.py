"""A group of nodes, as the nodes that it could create and those that it may run."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

from nodetune.cluster.fit import NodeShape
from nodetune.cluster.objects import Taint, text
from nodetune.model.gpu_rule import counts_gpus

ZONE, ARCH, OS = "topology.kubernetes.io/zone", "kubernetes.io/arch", "kubernetes.io/os"
ZONE_ID = "topology.k8s.aws/zone-id"
# Labels that a node has by its type and its place, whatever its group says.
OF_ANY_NODE = r"(topology\.[^/]+|(node|beta|failure-domain\.beta)\.kubernetes\.io)/.*|" + ARCH
# What the kubelet, the cloud's controllers, node-feature-discovery and the GPU Operator put on a
# node once it runs.
OF_RUNNING_NODES = (
    r"(nvidia\.com|feature\.node\.kubernetes\.io|nodetune\.io|vpc\.amazonaws\.com)/.*"
    r"|kubernetes\.io/hostname|metadata\.name|k8s\.io/cloud-provider-aws"
)
_EFFECTS = {e.lower(): e for e in ("NoSchedule", "NoExecute", "PreferNoSchedule")}


@dataclass(frozen=True)
class NodeGroup:
    name: str
    new: list[NodeShape]  # what its autoscaler believes that a new node would be
    running: list[NodeShape]  # what a node is, once it runs
    always_has_a_node: bool = False
    is_unread: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def templates(self) -> list[NodeShape]:
        # The autoscaler takes a running node as the template, and a minimum keeps one running.
        return self.running if self.always_has_a_node else self.new

    @property
    def has_untainted_gpus(self) -> bool:
        return any(
            all(taint.effect == "PreferNoSchedule" for taint in shape.taints)
            and not shape.doubt
            and (
                any(amount for name, amount in shape.free.items() if counts_gpus(name))
                or any(key.endswith("accelerator") for key in shape.labels)
            )
            for shape in self.running
        )


def without_taints(shape: NodeShape, keys: Container[str]) -> NodeShape:
    return replace(shape, taints=tuple(taint for taint in shape.taints if taint.key not in keys))


def read_taints(given: Any) -> list[Taint]:
    """Parse a list of objects or of `key=value:effect`, or a table of `value:effect`."""
    if isinstance(given, dict):
        given = [f"{key}={text(value)}" for key, value in given.items()]
    taints = []
    for entry in given or []:
        if isinstance(entry, str):
            pair, _, effect = entry.replace("=No", "=:No").rpartition(":")
            entry = dict(zip(("key", "value"), pair.split("=", 1), strict=False), effect=effect)
        taint = Taint.read(entry)
        if (known := _EFFECTS.get(taint.effect.replace("_", "").lower())) is None or not taint.key:
            raise ValueError(f"the taint {taint} needs a key and an effect")
        taints.append(taint._replace(effect=known))
    return taints
