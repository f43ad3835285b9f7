"""ResourceClaims, by which a pod gets GPUs through Dynamic Resource Allocation."""

import re
from typing import NamedTuple

from nodetune.cluster.objects import Raw

PATHS = [f"/apis/resource.k8s.io/{v}/resourceclaims" for v in ("v1", "v1beta2", "v1beta1")]
# Drivers and their device classes are named like gpu.nvidia.com and mig.nvidia.com.
_ABOUT_GPUS = re.compile(r"gpu|^mig\.")


class Claim(NamedTuple):
    namespace: str
    name: str
    gpus: int  # as allocated, or until then as requested

    @classmethod
    def read(cls, raw: Raw) -> "Claim":
        if allocation := (raw.get("status") or {}).get("allocation"):
            results = (allocation.get("devices") or {}).get("results") or []
            gpus = len({(r["pool"], r["device"]) for r in results if _holds_gpu(r, "driver")})
        else:
            gpus = sum(map(_requested, (raw["spec"].get("devices") or {}).get("requests") or []))
        return cls(raw["metadata"]["namespace"], raw["metadata"]["name"], gpus)


def _requested(request: Raw) -> int:
    # v1beta1 has the fields of `exactly` in the request itself.
    options = request.get("firstAvailable") or [request.get("exactly") or request]
    return next((o.get("count") or 1 for o in options if _holds_gpu(o, "deviceClassName")), 0)


def _holds_gpu(device: Raw, field: str) -> bool:
    """A monitor with admin access sees a GPU without holding it."""
    return bool(_ABOUT_GPUS.search(device.get(field, ""))) and not device.get("adminAccess")
