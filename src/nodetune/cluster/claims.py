"""ResourceClaims, by which a pod gets GPUs through Dynamic Resource Allocation."""

from typing import NamedTuple

from nodetune.cluster.objects import Raw
from nodetune.kube.claims import GROUPS
from nodetune.model.gpu_rule import claimed_gpus

PATHS = [f"{group}/resourceclaims" for group in GROUPS]


class Claim(NamedTuple):
    namespace: str
    name: str
    gpus: int  # as allocated, or until then as requested

    @classmethod
    def read(cls, raw: Raw) -> "Claim":
        return cls(raw["metadata"]["namespace"], raw["metadata"]["name"], claimed_gpus(raw))
