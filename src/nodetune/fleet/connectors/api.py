"""The connector's requests to the API server.

A failure that may pass raises ConnectionError, and any other NodetuneError.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from http import HTTPStatus
from typing import Any

import httpx2

from nodetune.files import rendering
from nodetune.fleet.connectors.addressing import CONTEXT_VARIABLE
from nodetune.kube import client, retry
from nodetune.model.errors import NodetuneError


class Unanswered(ConnectionError):
    """The request was sent and has no answer, so it may still take effect."""


class Conflict(ConnectionError):
    """The name is taken, or a precondition does not hold."""


@cache
def http() -> httpx2.Client:
    """One for all nodes, so that a credential plugin runs once."""
    return client.connect(None, os.environ.get(CONTEXT_VARIABLE) or None).http


def call(method: str, path: str, namespace: str, absent_ok: bool = False, **options: Any) -> Any:
    with _reporting(namespace):
        response = http().request(method, path, **options)
        if absent_ok and response.status_code == HTTPStatus.NOT_FOUND:
            return None
        return response.raise_for_status().json()


def names(path: str, namespace: str, selector: str, wanted: Callable[[Any], bool]) -> list[str]:
    """List the names of the objects that match a label selector and are `wanted`."""

    def read_pages() -> list[str]:
        found = []
        query = {"labelSelector": selector, "limit": "500", "continue": ""}
        while True:
            page = http().get(path, params=query).raise_for_status().json()
            found += [item["metadata"]["name"] for item in page["items"] if wanted(item)]
            query["continue"] = page["metadata"].get("continue", "")
            if not query["continue"]:
                return found

    with _reporting(namespace):
        return retry.whole_list(read_pages)


@contextlib.contextmanager
def _reporting(namespace: str) -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPStatusError as error:
        expired = error.response.status_code == HTTPStatus.GONE
        raise failure(error.response, namespace, may_pass=expired) from None
    except httpx2.HTTPError as error:
        unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
        kind = ConnectionError if unsent else Unanswered
        raise kind(f"the API server: {str(error) or type(error).__name__}") from None


def failure(response: httpx2.Response, namespace: str, may_pass: bool = False) -> Exception:
    """Return the error for a refusal. With `may_pass`, only a lack of rights is final."""
    status = response.status_code
    try:
        said = str(json.loads(response.text)["message"])
    except (ValueError, KeyError, TypeError):
        said = f"HTTP {status} {response.text[:200]}".strip()
    if status == HTTPStatus.FORBIDDEN and "violates PodSecurity" in said:
        return NodetuneError(
            f"Pod Security admission allows no privileged pod in the namespace {namespace}",
            hint="name another in NODETUNE_KUBERNETES_NAMESPACE, or run `kubectl label namespace "
            f"{namespace} pod-security.kubernetes.io/enforce=privileged --overwrite`",
        )
    if status == HTTPStatus.FORBIDDEN and re.search(r"cannot \w+ resource", said):
        roles = rendering.render("cluster/connector-roles.yaml", namespace=namespace)
        return NodetuneError(f"{said}; have these bound to you:\n{roles}")
    if status == HTTPStatus.GATEWAY_TIMEOUT:
        return Unanswered(said)
    if status == HTTPStatus.CONFLICT:
        return Conflict(said)
    refused = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    passing = may_pass or response.is_server_error or status == HTTPStatus.TOO_MANY_REQUESTS
    if passing and not refused:
        return ConnectionError(said)
    return NodetuneError(f"the API server refused: {said}")
