"""What a pod and its containers request, as the scheduler counts it."""

from decimal import Decimal

from lightkube.utils.quantity import parse_quantity

from nodetune.kube.resources import Raw


def pod_request(spec: Raw, resource: str) -> Decimal:
    """Return a pod's effective request, with init containers, sidecars and overhead."""
    sidecars = peak = Decimal(0)
    for container in spec.get("initContainers") or []:
        peak = max(peak, sidecars + request(container, resource))
        if container.get("restartPolicy") == "Always":
            sidecars += request(container, resource)
    running = sidecars + sum(request(container, resource) for container in spec["containers"])
    overhead = amount((spec.get("overhead") or {}).get(resource))
    return (request(spec, resource, by_limit=False) or max(peak, running)) + overhead


def request(holder: Raw, resource: str, *, by_limit: bool = True) -> Decimal:
    """Return a container's or a pod's request. It defaults to the limit if `by_limit`."""
    resources = holder.get("resources") or {}
    limit = (resources.get("limits") or {}).get(resource) if by_limit else None
    return amount((resources.get("requests") or {}).get(resource, limit))


def amount(quantity: object) -> Decimal:
    return Decimal(0) if quantity is None else parse_quantity(str(quantity).strip()) or Decimal(0)
