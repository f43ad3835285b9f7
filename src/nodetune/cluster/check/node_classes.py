"""Reads the node classes of Karpenter on AWS and of EKS Auto Mode, to which NodePools refer."""

import math
from dataclasses import dataclass

from nodetune.cluster.check.group import OS, ZONE, ZONE_ID
from nodetune.cluster.check.instances import EFA, InstanceType
from nodetune.cluster.check.node_settings import STORAGE, NodeSettings
from nodetune.cluster.objects import Requirement, Term, text
from nodetune.kube.resources import Raw

EC2, AUTO_MODE = "EC2NodeClass", "NodeClass"
CAPACITY_TYPE = "karpenter.sh/capacity-type"
# The device that pods write to and its default size, by AMI family. A custom AMI's is the last.
_VOLUMES = {
    "al2": ("/dev/xvda", "20Gi"),
    "bottlerocket": ("/dev/xvdb", "20Gi"),
    "ubuntu": ("/dev/sda1", "20Gi"),
    "windows": ("/dev/sda1", "50Gi"),
    "": ("", "20Gi"),
}
_AUTO_MODE_VOLUME, _AUTO_MODE_PODS = "80Gi", 110


@dataclass
class NodeClass:
    settings: NodeSettings
    requirements: Term = ()  # which hold beside the pool's own
    network_cards: int = 1  # how many an instance type needs
    efas: int = 0  # the same

    def allows(self, kind: InstanceType) -> bool:
        # In our table, a type with several network cards has an EFA for each.
        return self.network_cards <= max(kind.efas, 1) and self.efas <= kind.efas


def read(kind: str, document: Raw | None) -> NodeClass:
    """Read a node class, or without its document return what all of its kind have in common."""
    settings = NodeSettings(causes={STORAGE: f"its {kind} is not among the files"})
    if kind == AUTO_MODE:
        settings.kubelet = {"maxPods": _AUTO_MODE_PODS}
    elif kind == EC2:
        settings.most_efas = math.inf  # Karpenter attaches them for a pod that requests any
    found = NodeClass(settings)
    if document is None:
        return found
    settings.causes.clear()
    spec = document.get("spec") or {}
    if kind == AUTO_MODE:
        size = (spec.get("ephemeralStorage") or {}).get("size")
        settings.volume_size, settings.uses_instance_store = text(size or _AUTO_MODE_VOLUME), None
    else:
        _read_ec2(found, spec)
    if spec.get("placementGroupSelector"):
        settings.doubts.append("its placementGroupSelector was not judged")
    if is_not_ready(document):
        settings.doubts.append(f"its {kind} is not Ready")
    if not spec.get("capacityReservationSelectorTerms"):
        found.requirements += (Requirement(CAPACITY_TYPE, "NotIn", ("reserved",)),)
    subnets = (document.get("status") or {}).get("subnets") or []
    for label, key in ((ZONE, "zone"), (ZONE_ID, "zoneID")):
        if zones := tuple(text(subnet[key]) for subnet in subnets if key in subnet):
            found.requirements += (Requirement(label, "In", zones),)
    return found


def is_not_ready(document: Raw) -> bool:
    """Return whether an object's status says so. Karpenter makes no node from such a one."""
    conditions = (document.get("status") or {}).get("conditions") or []
    return any(c["type"] == "Ready" and text(c["status"]).lower() == "false" for c in conditions)


def _read_ec2(found: NodeClass, spec: Raw) -> None:
    settings = found.settings
    aliases = [term["alias"] for term in spec.get("amiSelectorTerms") or [] if "alias" in term]
    family = text(spec.get("amiFamily") or next(iter(aliases), "")).lower()
    settings.kubelet = dict(spec.get("kubelet") or {})
    if family.startswith("bottlerocket"):
        settings.kubelet.pop("podsPerCore", None)  # which it does not have
    if family.startswith("windows"):
        found.requirements += Requirement.equal({OS: "windows"})
    settings.volume_size = _volume_size(family, spec.get("blockDeviceMappings") or [])
    settings.uses_instance_store = spec.get("instanceStorePolicy") == "RAID0"
    if interfaces := spec.get("networkInterfaces"):
        found.network_cards = 1 + max(int(i.get("networkCardIndex") or 0) for i in interfaces)
        found.efas = sum(i.get("interfaceType") == "efa-only" for i in interfaces)
        settings.most_efas = found.efas
        settings.causes[EFA] = f"its networkInterfaces have {found.efas}"
    settings.note_script("userData", text(spec.get("userData")))
    if (spec.get("cpuOptions") or {}).get("nestedVirtualization") == "enabled":
        settings.doubts.append("only some instance types have its nestedVirtualization")


def _volume_size(family: str, mappings: list[Raw]) -> str:
    """Return the size by which Karpenter judges a pod's ephemeral storage."""
    device, default = next(volume for name, volume in _VOLUMES.items() if family.startswith(name))
    marked = [mapping for mapping in mappings if mapping.get("rootVolume")]
    usual = [m for m in mappings if m.get("deviceName") == device] if device else mappings[-1:]
    sizes = ((mapping.get("ebs") or {}).get("volumeSize") for mapping in marked + usual)
    return text(next(filter(None, sizes), default))
