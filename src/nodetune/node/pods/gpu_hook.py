"""Finds the containers that have their GPUs from NVIDIA's legacy hook.

The hook adds devices that are not in a container's specification. The runtime applies that anew
at each update of the container, which takes them away.
"""

from __future__ import annotations

import json

from nodetune.model.gpu_rule import NVIDIA, is_gpu
from nodetune.node.linux.tree import Tree
from nodetune.node.pods.container import Container, gpu_containers
from nodetune.node.pods.gpu_allocations import PCI_DEVICES, pci_kind

KEEP_ACCESS = "use CDI, or set PASS_DEVICE_SPECS=true on the device plugin"
# A privileged container has the kernel's log among its devices, and may open any device.
_KEEPS_ACCESS = {"/dev/nvidiactl", "/dev/kmsg"}
_VARIABLE = "NVIDIA_VISIBLE_DEVICES="


def legacy_gpu_hook(tree: Tree) -> list[str]:
    """Return the names of the running containers that an update would cost their GPUs."""
    found = []
    for container, _ in gpu_containers(tree):
        if _KEEPS_ACCESS.isdisjoint(container.devices) and _is_given_by_the_hook(tree, container):
            found.append(container.full_name)
    return found


def _is_given_by_the_hook(tree: Tree, container: Container) -> bool:
    """The hook acts on the variable. A container without that has another kind of device."""
    asks = [entry for entry in container.gpu_request.environment if entry.startswith(_VARIABLE)]
    if not asks or asks[-1].removeprefix(_VARIABLE) in ("", "none", "void"):
        return False
    return "nvidia-container-" in json.dumps(container.spec.get("hooks")) or _has_nvidia_gpu(tree)


def _has_nvidia_gpu(tree: Tree) -> bool:
    kinds = (pci_kind(tree, device) for device in tree.glob(f"{PCI_DEVICES}/*"))
    return any(vendor == NVIDIA and is_gpu(kind, vendor) for kind, vendor in kinds)
