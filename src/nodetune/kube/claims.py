"""Reads the ResourceClaims of one pod, in whichever version the API server has them."""

from nodetune.kube.client import Client
from nodetune.kube.errors import RequestFailed
from nodetune.kube.resources import RESOURCE_CLAIMS, Raw
from nodetune.model.gpu_rule import claimed_gpus


def claims_gpu(client: Client, pod: Raw) -> bool:
    """Return whether a pod holds a GPU through a claim. A claim that cannot be read does."""
    statuses = pod.get("status", {}).get("resourceClaimStatuses", [])
    generated = {status["name"]: status for status in statuses}
    for claim in pod["spec"].get("resourceClaims", []):
        source = claim if claim.get("resourceClaimName") else generated.get(claim["name"])
        if source is None:  # its claim has yet to be made from the template
            return True
        # A status with no name says that the pod needed no claim.
        name = source.get("resourceClaimName")
        if name and _gpus_of(client, pod["metadata"]["namespace"], name) != 0:
            return True
    return False


def _gpus_of(client: Client, namespace: str, name: str) -> int | None:
    try:
        for resource in RESOURCE_CLAIMS:
            if (claim := client.find(resource, name, namespace)) is not None:
                return claimed_gpus(claim)
    except (RequestFailed, ValueError, KeyError, TypeError, AttributeError):
        return None
    return None
