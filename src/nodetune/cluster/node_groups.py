"""Reads files of node groups, NodePools and Nodes, whichever each object is."""

from dataclasses import replace
from pathlib import Path

from nodetune.cluster import autoscaler_groups, documents, node_pools
from nodetune.cluster.fit import ANYTHING, Shape
from nodetune.cluster.group import Group
from nodetune.cluster.objects import GPU, Node, Raw, text
from nodetune.errors import InputError
from nodetune.model.documents import VERSION

# These can make nodes too, or change a NodePool's, so beside one no pod is a sure `never`.
_UNREAD_KINDS = (
    *("Provisioner", "NodeOverlay", "ComputeClass", "InstanceGroup"),
    *("MachineDeployment", "MachinePool", "MachineSet"),
)
_UNREAD_KEYS = ("nodegroup", "vmSize")  # of `aws eks describe-nodegroup` and `az aks nodepool list`


def read(*paths: Path) -> list[Group]:
    loaded = {path: documents.load(path) for path in paths}
    node_classes: dict[str, Raw] = {}
    for path, found in loaded.items():
        with documents.reading(path, "an EC2NodeClass"):
            classes = (document for document in found if document.get("kind") == "EC2NodeClass")
            node_classes |= {c["metadata"]["name"]: dict(c.get("spec") or {}) for c in classes}
    groups = []
    for path, found in loaded.items():
        own = []
        for number, document in enumerate(found, 1):
            with documents.reading(path, f"document {number}"):
                version = document.get("version", VERSION)
                if "nodeGroups" in document and text(version) != str(VERSION):
                    raise InputError(
                        f"{path} has version {version!r}; this release reads {VERSION}"
                    )
                own += _groups_in(document, node_classes)
        beside_others = paths[1:] and any(d.get("kind") == "EC2NodeClass" for d in found)
        if not (own or beside_others):
            raise _no_group(path)
        groups += own
    if all(group.is_unread for group in groups):
        raise _no_group(paths[0])
    return groups


def _groups_in(document: Raw, node_classes: dict[str, Raw]) -> list[Group]:
    kind = document.get("kind")
    if kind == "NodePool":
        return [node_pools.read(document, node_classes)]
    if kind == "Node":
        node = Node.read(document)
        shape = replace(Shape.of(node), tolerates_requests=None)
        return [Group(f"the Node {node.name}", [], [shape])]
    if kind == "ClusterConfig" or "managedNodeGroups" in document:
        return _from_eksctl(document)
    if kind in _UNREAD_KINDS or document.keys() & _UNREAD_KEYS:
        about = document.get("metadata") or document.get("nodegroup") or document
        name = about.get("name") or about.get("nodegroupName")
        return [_unread(f"the {kind or 'node group'} {name}")]
    if "machineType" in (document.get("config") or {}):
        return [autoscaler_groups.from_gke(document)]
    return [
        *map(autoscaler_groups.own, document.get("nodeGroups") or []),
        *map(autoscaler_groups.from_aws, document.get("AutoScalingGroups") or []),
    ]


def _from_eksctl(config: Raw) -> list[Group]:
    cluster = (config.get("metadata") or {}).get("name")
    groups = [
        autoscaler_groups.from_eksctl(group, cluster, managed=key == "managedNodeGroups")
        for key in ("nodeGroups", "managedNodeGroups")
        for group in config.get(key) or []
    ]
    if (auto_mode := config.get("autoModeConfig") or {}).get("enabled"):
        names = auto_mode.get("nodePools")
        groups += map(
            node_pools.built_in, ["general-purpose", "system"] if names is None else names
        )
    for profile in config.get("fargateProfiles") or []:
        groups.append(_unread(f"the Fargate profile {profile['name']}", {GPU: 0}))
    return groups


def _unread(name: str, free: dict[str, int] | None = None) -> Group:
    doubt = "nodetune does not read its kind"
    shape = Shape({}, (), free or {}, complete=False, unspecified=ANYTHING, doubt=doubt)
    return Group(name, [shape], [shape], is_unread=True)


def _no_group(path: Path) -> InputError:
    return InputError(
        f"{path} has no node group that nodetune reads",
        hint="give nodeGroups, AutoScalingGroups, GKE's node pools, NodePools or Nodes",
    )
