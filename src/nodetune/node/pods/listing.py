"""Finds running pods in the runtime's state on disk, for when NRI cannot tell us."""

from __future__ import annotations

import json
import os
import shutil

from nodetune.model.errors import NodetuneError
from nodetune.model.pod import Pod, is_static
from nodetune.model.snapshot import Snapshot
from nodetune.node.kubelet import flavours
from nodetune.node.linux import commands
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.container import Container, containers
from nodetune.node.pods.gpu_allocations import GpuAllocations


def ctr() -> list[str]:
    """Return the command of containerd's client, set to the kubelet's containers."""
    if runtime := flavours.collect(Snapshot(), Folder("/")).embedded_runtime:
        socket = f"{runtime.state}/containerd.sock"
        if os.path.exists(socket) and shutil.which(runtime.ctr[0]):
            return [*runtime.ctr, "--address", socket, "-n", "k8s.io"]
    return ["ctr", "-n", "k8s.io"]


class PodFinder:
    def __init__(self, root: str = "") -> None:
        self._tree = Folder(root or "/")
        self._labels: dict[str, dict[str, str]] = {}

    def find(self, known: frozenset[str] = frozenset()) -> list[Pod]:
        """Return the running pods, except those whose UID is in `known`."""
        found = [c for c in containers(self._tree) if c.pod_uid not in known]
        allocations = GpuAllocations(self._tree)
        gpus: dict[str, set[str]] = {}
        for each in found:
            names = gpus.setdefault(each.pod_cgroup, allocations.gpus_of(each.pod_uid))
            names |= allocations.gpus_of(each.pod_uid, each.gpu_request)
        sandboxes = [c for c in found if c.is_sandbox]
        self._labels = {
            sandbox.id: self._labels.get(sandbox.id) or _labels_of(sandbox) for sandbox in sandboxes
        }
        return [_pod_of(s, self._labels[s.id], gpus[s.pod_cgroup]) for s in sandboxes]


def _pod_of(sandbox: Container, labels: dict[str, str], gpus: set[str]) -> Pod:
    uid = sandbox.pod_uid
    namespace, name = sandbox.annotation("sandbox-namespace"), sandbox.annotation("sandbox-name")
    static = is_static(uid)
    return Pod(uid, namespace, name, sandbox.pod_cgroup, labels, static, bool(gpus), sorted(gpus))


def _labels_of(sandbox: Container) -> dict[str, str]:
    """Return a pod's labels from its bundle or containerd, or none if that does not answer."""
    if sandbox.labels is not None:
        return sandbox.labels
    try:
        info = commands.run([*ctr(), "containers", "info", sandbox.id], 20)
        return dict(json.loads(info)["Labels"])
    except (NodetuneError, ValueError, KeyError, TypeError):
        return {}
