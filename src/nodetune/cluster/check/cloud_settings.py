"""Finds the settings that decide whether a pod fits, in the groups of eksctl, AWS and GKE."""

import json
import math
import re
from typing import Any

from nodetune.cluster.check.instances import EFA, TYPES
from nodetune.cluster.check.node_settings import STORAGE, NodeSettings
from nodetune.cluster.objects import text
from nodetune.kube.resources import Raw

_EKSCTL_VOLUME_GIB = 80
_EKSCTL_SCRIPTS = ("preBootstrapCommands", "overrideBootstrapCommand", "bottlerocket")
_ABOUT_DISKS = re.compile("local.?(disks|storage)|ephemeral|nvme|raid|mkfs|mount", re.IGNORECASE)
_LAUNCH_SUSPENDED = "its process Launch is suspended"
# With such a value, GKE taints a pool's nodes, or they take only some pods.
_GKE_UNMODELLED = {
    "status": "ERROR|STOPPING",
    "queuedProvisioning.enabled": "true",
    "config.sandboxConfig.type": ".+",
    "config.imageType": "WINDOWS.*",
    "config.machineType": r"([ctn]\da|a4x)-.*",  # those with Arm CPUs
    "config.kubeletConfig.topologyManager.policy": "restricted|single-numa-node",
    "config.kubeletConfig.memoryManager.policy": "static",
}
_MOST_MIG_DEVICES = 7


def of_eksctl(group: Raw, instance_types: list[str]) -> NodeSettings:
    kubelet = {"maxPods": group.get("maxPodsPerNode") or None}
    settings = NodeSettings(kubelet | (group.get("kubeletExtraConfig") or {}))
    if "Launch" in (group.get("asgSuspendProcesses") or []):
        settings.doubts.append(_LAUNCH_SUSPENDED)
    if group.get("launchTemplate"):
        settings.doubts.append("what its launchTemplate sets is not given")
        return settings
    settings.volume_size = f"{group.get('volumeSize') or _EKSCTL_VOLUME_GIB}Gi"
    for key in _EKSCTL_SCRIPTS:
        script = json.dumps(group.get(key), default=str)
        settings.note_script(key, script)
        if _ABOUT_DISKS.search(script):
            settings.volume_size = ""
            settings.causes[STORAGE] = f"its {key} may choose another disk"
    settings.most_efas, settings.causes[EFA] = 0, "efaEnabled is not set"
    if group.get("efaEnabled"):
        # One launch template serves all of its types.
        counts = [TYPES[name].efas for name in instance_types if name in TYPES]
        settings.most_efas = min(counts, default=math.inf)
        settings.causes[EFA] = "one of its instance types may have no more"
    return settings


def of_aws(group: Raw) -> NodeSettings:
    settings = NodeSettings(causes=dict.fromkeys((STORAGE, EFA), "no tag gives it"))
    if any(process["ProcessName"] == "Launch" for process in group.get("SuspendedProcesses") or []):
        settings.doubts.append(_LAUNCH_SUSPENDED)
    if group.get("Status"):  # which only a group that is being deleted has
        settings.doubts.append(f"its status is {group['Status']}")
    return settings


def of_gke(pool: Raw) -> NodeSettings:
    settings = NodeSettings({"maxPods": _at(pool, "maxPodsConstraint.maxPodsPerNode")})
    settings.causes[STORAGE] = "GKE's reserves of its diskSizeGb or its SSDs are not judged"
    for path, pattern in _GKE_UNMODELLED.items():
        if re.fullmatch(pattern, value := text(_at(pool, path)), re.IGNORECASE):
            settings.doubts.append(f"its {path} is {value}, which was not judged")
    return settings


def most_shares(accelerator: Raw) -> int:
    """Return how many times GKE may offer each GPU of a pool."""
    clients = int(_at(accelerator, "gpuSharingConfig.maxSharedClientsPerGpu") or 1)
    return clients * (_MOST_MIG_DEVICES if accelerator.get("gpuPartitionSize") else 1)


def _at(document: Any, path: str) -> Any:
    """Return the value at a dotted path, or None."""
    for key in path.split("."):
        document = (document or {}).get(key)
    return document
