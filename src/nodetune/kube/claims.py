"""Reads the ResourceClaims of one pod, in whichever version the API server has them."""

from collections.abc import Mapping
from typing import Any

import httpx2

from nodetune.model.gpu_rule import claimed_gpus

GROUPS = [f"/apis/resource.k8s.io/{version}" for version in ("v1", "v1beta2", "v1beta1")]


def claims_gpu(http: httpx2.Client, pod: Mapping[str, Any]) -> bool:
    """Return whether a pod holds a GPU through a claim. A claim that cannot be read does."""
    statuses = pod.get("status", {}).get("resourceClaimStatuses", [])
    generated = {status["name"]: status for status in statuses}
    for claim in pod["spec"].get("resourceClaims", []):
        source = claim if claim.get("resourceClaimName") else generated.get(claim["name"])
        if source is None:  # its claim has yet to be made from the template
            return True
        # A status with no name says that the pod needed no claim.
        name = source.get("resourceClaimName")
        if name and _gpus_of(http, pod["metadata"]["namespace"], name) != 0:
            return True
    return False


def _gpus_of(http: httpx2.Client, namespace: str, name: str) -> int | None:
    try:
        for group in GROUPS:
            answer = http.get(f"{group}/namespaces/{namespace}/resourceclaims/{name}")
            if answer.status_code != httpx2.codes.NOT_FOUND:
                return claimed_gpus(answer.raise_for_status().json())
    except (httpx2.HTTPError, OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return None
