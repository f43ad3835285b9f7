"""What a GPU is: on the PCI bus, among Kubernetes' resources, in claims, and by its device id.

The node, the rollout and the cluster process all ask this module, so that they agree.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

NVIDIA, AMD = "0x10de", "0x1002"  # PCI vendors
NVIDIA_GPU = "nvidia.com/gpu"

# An amount of a GPU's memory or time. Koordinator's `gpu` is in percent.
_SHARE = re.compile(
    r".*/(v?gpu|vcuda)[-._]?(mem|core).*|koordinator\.sh/gpu"
    r"|gpu\.intel\.com/(millicores|memory\.max|tiles)"
)
# NVIDIA's domain has NICs too, under any name, so its GPUs are listed and the rest are none.
_COUNTED = re.compile(
    r".*/[pv]?gpu(\.shared|-count|-number|\.\w+\.com)?"
    r"|nvidia\.com/(gpu[-.]|mig-|tesla|grid|rtx|nvidia_|([abhlpv]|g[a-z]|tu|ad)\d\d|[lt]4\b).*"
    r"|amd\.com/[a-z]px_nps\d|gpu\.intel\.com/(i915|xe)",
    re.IGNORECASE,
)
_DRIVER = re.compile(r"\b[pv]?gpus?\b|^mig\.")
_PCI_ADDRESS = re.compile(r"([0-9a-f]{4,8})(:[0-9a-f]{2}:[0-9a-f]{2}\.\d)(::\d+)?")
# Each form of id, and the plain name of its GPU.
_ID_FORMS = {
    r"(?:MIG-)?(GPU-[^:/]+)([:/].*)?": r"\1",  # with a replica, or as a MIG device's parent
    r"(MIG-[^:]+|\d+):.*": r"\1",  # a replica, or an index with its MIG device
    r"(nvidia\d+)(/.*)?": r"/dev/\1",  # GKE's, with a partition or a replica
    r"(?:.*-)?gpu-(\d+)(-mig-.*)?": r"/dev/nvidia\1",  # NVIDIA's DRA driver, by minor number
    r"(?:.*-)?gpu-\d+-(\d+)": r"/dev/dri/renderD\1",  # AMD's DRA driver
}


def is_gpu(pci_class: str, vendor: str) -> bool:
    """Return whether a PCI device is a GPU. AMD's Instinct cards have the accelerator class."""
    if vendor == AMD:
        return pci_class.startswith(("0x03", "0x12"))
    return vendor == NVIDIA and pci_class.startswith("0x03")


def counts_gpus(resource: str) -> bool:
    """Return whether each unit of a resource is one GPU, or one slice or replica of a GPU."""
    return bool(_COUNTED.fullmatch(resource)) and not _SHARE.fullmatch(resource)


def holds_gpu(resource: str) -> bool:
    """Return whether a pod that has some of a resource is on a GPU, if only for a share of it."""
    return bool(_COUNTED.fullmatch(resource) or _SHARE.fullmatch(resource))


def is_gpu_driver(name: str) -> bool:
    """Return whether a DRA driver, or a device class, is for GPUs."""
    return bool(_DRIVER.search(name))


def allocated_gpus(status: Mapping[str, Any]) -> set[tuple[str, str]]:
    """Return the pool and name of each GPU that an allocated ResourceClaim holds."""
    results = (status["allocation"].get("devices") or {}).get("results") or []
    return {(each["pool"], each["device"]) for each in results if _claims_gpu(each, "driver")}


def claimed_gpus(claim: Mapping[str, Any]) -> int:
    """Return how many GPUs a ResourceClaim holds or, until it is allocated, asks for."""
    if (claim.get("status") or {}).get("allocation"):
        return len(allocated_gpus(claim["status"]))
    count = 0
    for request in (claim["spec"].get("devices") or {}).get("requests") or []:
        # v1beta1 has the fields of `exactly` in the request itself.
        options = request.get("firstAvailable") or [request.get("exactly") or request]
        of_gpus = [option for option in options if _claims_gpu(option, "deviceClassName")]
        count += (of_gpus[0].get("count") or 1) if of_gpus else 0
    return count


def _claims_gpu(device: Mapping[str, Any], field: str) -> bool:
    # A monitor with admin access sees a GPU without holding it.
    return is_gpu_driver(device.get(field, "")) and not device.get("adminAccess")


def gpu_name(device_id: str) -> str:
    """Return the UUID, index, device node or PCI address in an id. Any other id stays as it is."""
    name = device_id.rpartition("=")[2]  # CDI puts the kind first
    if address := _PCI_ADDRESS.fullmatch(name.lower()):
        return f"{int(address[1], 16):04x}{address[2]}"
    for form, plain in _ID_FORMS.items():
        if found := re.fullmatch(form, name):
            return found.expand(plain)
    return name


def is_gpu_id(device_id: str) -> bool:
    """Return whether only a GPU can have this id, whatever its resource is called."""
    return gpu_name(device_id).startswith(("GPU-", "MIG-", "/dev/nvidia"))


def is_token(device_id: str) -> bool:
    """Return whether an id only counts a share, whose GPU a scheduler such as HAMi picks itself."""
    return bool(re.fullmatch(r"GPU-[0-9a-f-]{36}-.+", device_id))


def pci_address(device_id: str, addresses: Mapping[str, str]) -> str | None:
    """Return where the device with an id is, given each GPU's address by its plain names.

    None is unknown: it may be any GPU.
    """
    name = gpu_name(device_id)
    return name if _PCI_ADDRESS.fullmatch(name) else addresses.get(name)
