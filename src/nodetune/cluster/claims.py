"""ResourceClaims, by which a pod gets GPUs through Dynamic Resource Allocation."""

from typing import NamedTuple

from nodetune.kube.resources import Raw
from nodetune.model.gpu_rule import claimed_gpus


class Claim(NamedTuple):
    namespace: str
    name: str
    gpus: int  # as allocated, or until then as requested

    @classmethod
    def read(cls, raw: Raw) -> "Claim":
        return cls(raw["metadata"]["namespace"], raw["metadata"]["name"], claimed_gpus(raw))
