"""The short-lived privileged pod through which a node is reached."""

import contextlib
import os
import re
import secrets

import yaml

from nodetune.files import rendering
from nodetune.fleet.connectors import api, host_list
from nodetune.fleet.connectors.created_pod import CreatedPod
from nodetune.fleet.connectors.session import RELAY
from nodetune.fleet.packing import NODE_PYTHON
from nodetune.kube.exec_stream import ExecStream
from nodetune.kube.resources import NODES, PODS, Raw
from nodetune.model.errors import InputError, NodetuneError, Unreachable
from nodetune.model.node_labels import is_unasked_control_plane
from nodetune.node.session import UNIT_PREFIX

# It runs as root on the node, and a tag can move. The digest is that of the multi-architecture
# index, from repos/busybox/remote/1.37.0.md of docker-library/repo-info.
IMAGE = (
    "docker.io/library/busybox:1.37.0"
    "@sha256:9db7b59979c38555a39def84a31fb98b5296952f9e3afd4f6f11f05b07adfab0"
)
NAMESPACE = "kube-system"
_LABEL = "nodetune.io/connector"
_POD_PREFIX = "nodetune-connector-"
_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_ENDED = ("Succeeded", "Failed")
_CANNOT_PULL = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_WITHOUT_PYTHON = re.compile("Bottlerocket|Talos")
# How the pod's own script ends where it finds no Python.
_NO_PYTHON_STATUS = 39
_MOST_UIDS = 8

# A run can connect to a node again while the kubelet is still stopping its last pod there.
_uids_by_node: dict[str, list[str]] = {}


def node_names(selector: str) -> list[str]:
    """Return the node of this name, or the Linux workers that match a label selector.

    A selector that matches none is recorded in `host_list`. An outage raises Unreachable.
    """
    if not host_list.is_selector(selector):
        if not re.fullmatch(_NAME, selector.lower()):
            raise InputError(
                f"{selector!r:.60} names no node",
                hint="write @kubernetes/NODE or @kubernetes/LABEL=VALUE",
            )
        return [selector.lower()]

    def name_if_worker(node: Raw) -> str | None:
        labels = node["metadata"].get("labels", {})
        if _is_windows(node) or is_unasked_control_plane(labels, selector):
            return None
        return str(node["metadata"]["name"])

    try:
        with api.explaining(_namespace(None)):
            listing = api.client().list_all(NODES, name_if_worker, labels=selector)
    except OSError as error:
        raise Unreachable(f"cannot list the Nodes: {error}") from None
    names = [name for name in listing.items if name]
    if not names:
        host_list.unmatched.add(selector)
    return names


class NodePod:
    """A route for a session. A pod that ends, at a reboot or at its deadline, is replaced."""

    def __init__(self, node: str, image: str | None = None, namespace: str | None = None) -> None:
        self._node = node
        self._image = image or os.environ.get("NODETUNE_KUBERNETES_IMAGE") or IMAGE
        self._namespace = _namespace(namespace)
        self._created: list[CreatedPod] = []  # the last is the one in use
        self._closed = False
        self.pod_uids = _uids_by_node.setdefault(node, [])
        self._has_run = False  # whether one of our pods has
        self._last_end = ""  # why the one before ended, as the end of a message

    def open(self, session: str) -> ExecStream:
        if not (self._created or self._has_run):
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
        with api.explaining(self._namespace, may_pass=True):
            stream = api.client().execute(self._namespace, self._created[-1].name, RELAY)
        self._has_run = True
        return stream

    def close(self) -> None:
        """Remove our pods. Raises NodetuneError, with their names, where any may remain."""
        self._closed = True
        problems = [problem for pod in self._created if (problem := pod.remove())]
        if problems:
            raise NodetuneError("; ".join(problems))
        if self._created:
            self._sweep()

    def _sweep(self) -> None:
        """Remove the ended pods that runs which died have left on this node."""
        # They run nothing any more, and the next run tries again.
        with contextlib.suppress(NodetuneError):
            client = api.removal_client()
            listing = client.list_all(
                PODS,
                dict,
                namespace=self._namespace,
                labels=f"{_LABEL}=true",
                fields=f"spec.nodeName={self._node}",
            )
            for pod in listing.items:
                if pod["status"].get("phase") in _ENDED:
                    name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
                    client.delete_pod(self._namespace, name, uid)

    def _require_usable_node(self) -> None:
        with api.explaining(self._namespace):
            node = api.client().find(NODES, self._node)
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

    def _status(self) -> Raw | None:
        pod = self._created[-1].read() if self._created else None
        if not pod:
            return None
        if (uid := pod["metadata"]["uid"]) not in self.pod_uids:
            self.pod_uids[:] = [*self.pod_uids, uid][-_MOST_UIDS:]
        return dict(pod["status"])

    def _require_running(self, status: Raw) -> None:
        waiting = _container_state(status).get("waiting", {})
        if waiting.get("reason") in _CANNOT_PULL and not self._has_run:
            raise NodetuneError(
                f"the node cannot pull {self._image}: {waiting.get('message', waiting['reason'])}",
                hint="name one that it can, in NODETUNE_KUBERNETES_IMAGE",
            )
        if status.get("phase") != "Running":
            said = waiting.get("message") or waiting.get("reason") or "the kubelet has not taken it"
            pod = self._created[-1]
            raise ConnectionError(f"its pod {pod} is not running: {said}{self._last_end}")

    def _why_it_ended(self, status: Raw) -> NodetuneError:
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
        # One that may yet appear is asked for again, under its name, so that there is only one.
        if not (self._created and self._created[-1].may_yet_appear):
            self._created = [pod for pod in self._created if not pod.try_to_remove()]
            if self._closed:
                raise NodetuneError("the connection is closed")
            self._created.append(CreatedPod(self._namespace, _POD_PREFIX + secrets.token_hex(5)))
        pod = self._created[-1]
        text = rendering.render(
            "cluster/connector-pod.yaml",
            name=pod.name,
            label=_LABEL,
            node=self._node,
            image=self._image,
            python=NODE_PYTHON,
            no_python_status=_NO_PYTHON_STATUS,
            session_folder=f"/run/{UNIT_PREFIX}{session}",
        )
        pod.create(yaml.safe_load(text))


def _namespace(chosen: str | None) -> str:
    name = chosen or os.environ.get("NODETUNE_KUBERNETES_NAMESPACE") or NAMESPACE
    if not re.fullmatch(_NAME, name):
        raise InputError(f"{name!r:.60} cannot be the name of a namespace")
    return name


def _container_state(status: Raw) -> Raw:
    return dict((status.get("containerStatuses") or [{}])[0].get("state", {}))


def _is_windows(node: Raw) -> bool:
    return bool(node["status"].get("nodeInfo", {}).get("operatingSystem") == "windows")
