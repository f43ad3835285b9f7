"""The connector's client, and what its failures mean to a session and to the user."""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import cache
from http import HTTPStatus

from nodetune.files import rendering
from nodetune.fleet.connectors.addressing import CONTEXT_VARIABLE
from nodetune.kube import retry
from nodetune.kube.client import Client, connect
from nodetune.kube.errors import RequestFailed
from nodetune.model.errors import NodetuneError

_REMOVAL_TIMEOUT_S = 10


class Unanswered(ConnectionError):
    """The request was sent and has no answer, so it may still take effect."""


@cache
def client() -> Client:
    """One for all nodes, so that a credential plugin runs once."""
    return connect(None, os.environ.get(CONTEXT_VARIABLE) or None)


@cache
def removal_client() -> Client:
    """Gives up sooner, since the end of a run waits for its pods' removal."""
    return client().with_timeout(_REMOVAL_TIMEOUT_S)


@contextlib.contextmanager
def explaining(namespace: str, *, may_pass: bool = False) -> Iterator[None]:
    """Raise a failure that may pass as ConnectionError, and any other as NodetuneError.

    With `may_pass`, only a lack of rights is final.
    """
    try:
        yield
    except RequestFailed as error:
        raise _explained(error, namespace, may_pass) from None


def _explained(error: RequestFailed, namespace: str, may_pass: bool) -> Exception:
    status, said = error.status, str(error)
    passing = Unanswered if error.may_take_effect else ConnectionError
    if status is None:
        return passing(f"the API server: {said}")
    if status == HTTPStatus.FORBIDDEN and "violates PodSecurity" in said:
        return NodetuneError(
            f"Pod Security admission allows no privileged pod in the namespace {namespace}",
            hint="name another in NODETUNE_KUBERNETES_NAMESPACE, or run `kubectl label namespace "
            f"{namespace} pod-security.kubernetes.io/enforce=privileged --overwrite`",
        )
    if status == HTTPStatus.FORBIDDEN and re.search(r"cannot \w+ resource", said):
        roles = rendering.render("cluster/connector-roles.yaml", namespace=namespace)
        return NodetuneError(f"{said}; have these bound to you:\n{roles}")
    lacks_rights = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    is_outdated = status in (HTTPStatus.CONFLICT, HTTPStatus.GONE)
    if not lacks_rights and (may_pass or is_outdated or retry.may_pass(status)):
        return passing(said)
    return NodetuneError(f"the API server refused: {said}")
