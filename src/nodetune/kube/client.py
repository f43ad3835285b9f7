"""Kubernetes API calls that the rollout and the cluster process share."""

import contextlib
from collections.abc import Container, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import httpx2
import lightkube
from lightkube import ApiError
from lightkube.config.models import Cluster, User
from lightkube.models.meta_v1 import DeleteOptions, ObjectMeta, Preconditions
from lightkube.resources.core_v1 import Pod
from lightkube.utils.quantity import parse_quantity

from nodetune.kube import config
from nodetune.kube.transport import Transport
from nodetune.model.errors import InputError, NodetuneError

FORBIDDEN, GONE, CONFLICT = 403, 404, 409


class Client(lightkube.Client):
    """lightkube's typed calls, and `http` for lists and watches of plain JSON."""

    def __init__(self, transport: Transport) -> None:
        url, timeout = str(transport.url), httpx2.Timeout(30)
        server = lightkube.KubeConfig.from_one(cluster=Cluster(server=url), user=User())
        super().__init__(server, timeout=timeout, transport=transport, trust_env=False)
        self.http = httpx2.Client(base_url=url, timeout=timeout, transport=transport)


def connect(kubeconfig: Path | None, context: str | None) -> Client:
    """Return a client from a kubeconfig, or without one from the pod's service account."""
    try:
        return Client(Transport(config.load(kubeconfig, context)))
    except OSError as error:
        raise InputError(f"cannot use the kubeconfig: {error}") from None
    except (httpx2.InvalidURL, ValueError):  # whose messages can quote a proxy's password
        raise InputError("the kubeconfig's server or proxy-url is not a usable URL") from None


@contextlib.contextmanager
def asking(to: str, *, ignoring: Container[int | None] = ()) -> Iterator[None]:
    """Report a failed call as "cannot {to}". A status that is ignored only ends the block."""
    try:
        yield
    except (httpx2.HTTPError, OSError) as error:
        if not (isinstance(error, ApiError) and error.status.code in ignoring):
            raise NodetuneError(f"cannot {to}: {error or type(error).__name__}") from None


def evict(client: lightkube.Client, namespace: str, name: str, uid: str) -> str | None:
    """Evict a pod. Return the reason for a refusal that may be retried, or else None."""
    eviction = Pod.Eviction(
        metadata=ObjectMeta(name=name, namespace=namespace),
        deleteOptions=DeleteOptions(preconditions=Preconditions(uid=uid)),
    )
    with asking(f"evict {namespace}/{name}"):
        try:
            client.create(eviction, name, namespace=namespace)
        except ApiError as error:
            if error.status.code == FORBIDDEN and "being terminated" not in str(error):
                raise
            return None if error.status.code in (GONE, CONFLICT) else str(error)
    return None


def pod_request(spec: Mapping[str, Any], resource: str) -> Decimal:
    """Return a pod's effective request, with init containers, sidecars and overhead."""
    sidecars = peak = Decimal(0)
    for container in spec.get("initContainers") or []:
        peak = max(peak, sidecars + request(container, resource))
        if container.get("restartPolicy") == "Always":
            sidecars += request(container, resource)
    running = sidecars + sum(request(container, resource) for container in spec["containers"])
    overhead = amount((spec.get("overhead") or {}).get(resource))
    return (request(spec, resource, by_limit=False) or max(peak, running)) + overhead


def request(holder: Mapping[str, Any], resource: str, *, by_limit: bool = True) -> Decimal:
    """Return a container's or a pod's request. It defaults to the limit if `by_limit`."""
    resources = holder.get("resources") or {}
    limit = (resources.get("limits") or {}).get(resource) if by_limit else None
    return amount((resources.get("requests") or {}).get(resource, limit))


def amount(quantity: object) -> Decimal:
    return Decimal(0) if quantity is None else parse_quantity(str(quantity).strip()) or Decimal(0)
