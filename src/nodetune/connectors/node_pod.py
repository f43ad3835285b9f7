"""The short-lived privileged pod through which a node is reached."""

import contextlib
import json
import os
import re
import secrets
from functools import cache
from http import HTTPStatus
from typing import Any

import httpx2
import yaml

from nodetune import kube, rendering
from nodetune.connectors import CONTEXT_VARIABLE
from nodetune.connectors.session import RELAY
from nodetune.errors import InputError, NodetuneError
from nodetune.kube.exec_stream import ExecStream
from nodetune.node.session import UNIT_PREFIX
from nodetune.packing import NODE_PYTHON

IMAGE, NAMESPACE = "busybox:1.37", "kube-system"
_LABEL = "nodetune.io/connector"
_POD_PREFIX = "nodetune-connector-"
_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_ENDED = ("Succeeded", "Failed")
_CANNOT_PULL = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_WITHOUT_PYTHON = re.compile("Bottlerocket|Talos")
# How the pod's own script ends where it finds no Python.
_NO_PYTHON_STATUS = 39
_REMOVAL_S = 10


@cache
def _http() -> httpx2.Client:
    """One for all nodes, so that a credential plugin runs once."""
    return kube.connect(None, os.environ.get(CONTEXT_VARIABLE) or None).http


def node_names(selector: str) -> list[str]:
    """Return the node of this name, or the Linux nodes that match LABEL=VALUE."""
    if "=" not in selector:
        if not re.fullmatch(_NAME, selector.lower()):
            raise InputError(
                f"{selector!r:.60} names no node",
                hint="write @kubernetes/NODE or @kubernetes/LABEL=VALUE",
            )
        return [selector.lower()]
    names: list[str] = []
    query = {"labelSelector": selector, "limit": "500", "continue": ""}
    while True:
        try:
            page = _call("GET", "/api/v1/nodes", _namespace(None), params=query)
        except OSError as error:
            raise NodetuneError(f"cannot list the Nodes: {error}") from None
        names += [node["metadata"]["name"] for node in page["items"] if not _is_windows(node)]
        query["continue"] = page["metadata"].get("continue", "")
        if not query["continue"]:
            break
    if not names:
        raise InputError(f"the cluster has no Linux node with {selector}")
    return names


class NodePod:
    """A route for a session. A pod that ends, at a reboot or at its deadline, is replaced."""

    def __init__(self, node: str, image: str | None = None, namespace: str | None = None) -> None:
        self._node = node
        self._image = image or os.environ.get("NODETUNE_KUBERNETES_IMAGE") or IMAGE
        self._namespace = _namespace(namespace)
        self._pods = f"/api/v1/namespaces/{self._namespace}/pods"
        self._name = ""  # of our pod
        self.pod_uid = ""
        self._has_run = False  # whether one of our pods has
        self._last_end = ""  # why the one before ended, as the end of a message

    def open(self, session: str) -> ExecStream:
        if not (self._name or self._has_run):
            self._require_usable_node()
        status = self._status()
        if status is None or status.get("phase") in _ENDED:
            ended = _container_state(status or {}).get("terminated", {})
            if status and (not self._has_run or ended.get("exitCode") == _NO_PYTHON_STATUS):
                raise self._why_it_ended(status)
            said = ended.get("message", "").strip()
            self._last_end = f"; the one before ended with: {said}" if said else ""
            self._replace(session)
            raise ConnectionError(f"its pod is starting{self._last_end}")
        self._require_running(status)
        try:
            stream = ExecStream(_http(), f"{self._pods}/{self._name}", RELAY)
        except httpx2.HTTPStatusError as error:
            raise _failure(error.response, self._namespace, may_pass=True) from None
        except httpx2.HTTPError as error:
            raise ConnectionError(f"the API server: {error or type(error).__name__}") from None
        self._has_run = True
        return stream

    def close(self) -> None:
        """Remove our pod, and any that a run which died has left on this node."""
        if not self._name:
            return
        self._remove(self._name)
        query = {"labelSelector": _LABEL, "fieldSelector": f"spec.nodeName={self._node}"}
        with contextlib.suppress(OSError, NodetuneError):
            for pod in self._call("GET", self._pods, params=query, timeout=_REMOVAL_S)["items"]:
                if pod["status"].get("phase") in _ENDED:
                    self._remove(pod["metadata"]["name"])
        self._name = ""

    def _require_usable_node(self) -> None:
        node = self._call("GET", f"/api/v1/nodes/{self._node}", absent_ok=True)
        if node is None:
            raise NodetuneError(f"the cluster has no Node {self._node}", hint="check the context")
        system = node["status"].get("nodeInfo", {}).get("osImage", "")
        if _is_windows(node) or _WITHOUT_PYTHON.search(system):
            raise NodetuneError(f"{system or 'Windows'} has no {NODE_PYTHON}, which nodetune needs")
        ready = [c for c in node["status"].get("conditions", []) if c["type"] == "Ready"]
        if not ready or ready[0]["status"] != "True":
            said = ready[0].get("message") if ready else "it has never reported"
            raise NodetuneError(
                f"the Node {self._node} is not Ready ({said})",
                hint="this way in needs a working kubelet, so use SSH or the node's console",
            )

    def _status(self) -> dict[str, Any] | None:
        pod = self._name and self._call("GET", f"{self._pods}/{self._name}", absent_ok=True)
        if not pod:
            return None
        self.pod_uid = pod["metadata"]["uid"]
        return dict(pod["status"])

    def _require_running(self, status: dict[str, Any]) -> None:
        waiting = _container_state(status).get("waiting", {})
        if waiting.get("reason") in _CANNOT_PULL and not self._has_run:
            raise NodetuneError(
                f"the node cannot pull {self._image}: {waiting.get('message', waiting['reason'])}",
                hint="name one that it can, in NODETUNE_KUBERNETES_IMAGE",
            )
        if status.get("phase") != "Running":
            said = waiting.get("message") or waiting.get("reason") or "the kubelet has not taken it"
            pod = f"{self._namespace}/{self._name}"
            raise ConnectionError(f"its pod {pod} is not running: {said}{self._last_end}")

    def _why_it_ended(self, status: dict[str, Any]) -> NodetuneError:
        ended = _container_state(status).get("terminated")
        if not ended:
            said = status.get("message") or status.get("reason")
            return NodetuneError(f"the kubelet refused its pod: {said}")
        if ended["exitCode"] == _NO_PYTHON_STATUS:
            return NodetuneError(f"there is no {NODE_PYTHON}", hint="install Python 3.9 or later")
        said = ended.get("message", "").strip() or f"exit status {ended['exitCode']}"
        return NodetuneError(
            f"its pod ended at once ({said})", hint=f"{self._image} must have sh, sleep and chroot"
        )

    def _replace(self, session: str) -> None:
        if self._name:
            self._remove(self._name)
        # Named first, since a request can take effect although its answer is lost.
        self._name = f"{_POD_PREFIX}{secrets.token_hex(5)}"
        text = rendering.render(
            "cluster/connector-pod.yaml",
            name=self._name,
            label=_LABEL,
            node=self._node,
            image=self._image,
            python=NODE_PYTHON,
            no_python_status=_NO_PYTHON_STATUS,
            session_folder=f"/run/{UNIT_PREFIX}{session}",
        )
        self._call("POST", self._pods, json=yaml.safe_load(text))

    def _remove(self, name: str) -> None:
        # The pod ends by itself soon after its session, and the next run removes it.
        with contextlib.suppress(OSError, NodetuneError):
            at_once = {"gracePeriodSeconds": 0}
            self._call("DELETE", f"{self._pods}/{name}", params=at_once, timeout=_REMOVAL_S)

    def _call(self, method: str, path: str, **options: Any) -> Any:
        return _call(method, path, self._namespace, **options)


def _namespace(chosen: str | None) -> str:
    name = chosen or os.environ.get("NODETUNE_KUBERNETES_NAMESPACE") or NAMESPACE
    if not re.fullmatch(_NAME, name):
        raise InputError(f"{name!r:.60} cannot be the name of a namespace")
    return name


def _call(method: str, path: str, namespace: str, absent_ok: bool = False, **options: Any) -> Any:
    try:
        response = _http().request(method, path, **options)
    except httpx2.HTTPError as error:
        raise ConnectionError(f"the API server: {error or type(error).__name__}") from None
    if absent_ok and response.status_code == HTTPStatus.NOT_FOUND:
        return None
    if not response.is_success:
        raise _failure(response, namespace)
    return response.json()


def _failure(response: httpx2.Response, namespace: str, may_pass: bool = False) -> Exception:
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
    refused = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    passing = may_pass or response.is_server_error or status == HTTPStatus.TOO_MANY_REQUESTS
    if passing and not refused:
        return ConnectionError(said)
    return NodetuneError(f"the API server refused: {said}")


def _container_state(status: dict[str, Any]) -> dict[str, Any]:
    return dict((status.get("containerStatuses") or [{}])[0].get("state", {}))


def _is_windows(node: dict[str, Any]) -> bool:
    return bool(node["status"].get("nodeInfo", {}).get("operatingSystem") == "windows")
