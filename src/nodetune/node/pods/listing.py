"""Lists the running pods by name, from the runtime's state on disk. It needs no agent."""

from __future__ import annotations

import json
import os
import shutil

from nodetune.model.errors import NodetuneError
from nodetune.model.pod import Pod, is_static
from nodetune.model.profile import Tiers
from nodetune.model.snapshot import Snapshot
from nodetune.model.tiers import tier_of
from nodetune.node.kubelet import flavours
from nodetune.node.linux import commands
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.container import Container, containers
from nodetune.node.pods.gpu_allocations import GpuAllocations, GpuRequest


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
        requests: dict[str, list[GpuRequest]] = {}
        for container in found:
            requests.setdefault(container.pod_cgroup, []).append(container.gpu_request)
        allocations = GpuAllocations(self._tree)
        pods, labels = [], {}
        for sandbox in (container for container in found if container.is_sandbox):
            # Asking containerd starts a process, so that is done once for each sandbox.
            labels[sandbox.id] = self._labels.get(sandbox.id) or _labels_of(sandbox)
            gpus = allocations.gpus_of_pod(sandbox.pod_uid, requests[sandbox.pod_cgroup])
            pods.append(_pod_of(sandbox, labels[sandbox.id], gpus))
        self._labels = labels
        return pods

    def with_tiers(
        self, rules: Tiers, known: frozenset[str] = frozenset()
    ) -> list[tuple[Pod, str]]:
        """Return the same pods, each with its tier."""
        return [(pod, tier_of(pod, rules)) for pod in self.find(known)]


def _pod_of(sandbox: Container, labels: dict[str, str], gpus: list[str]) -> Pod:
    uid = sandbox.pod_uid
    namespace, name = sandbox.annotation("sandbox-namespace"), sandbox.annotation("sandbox-name")
    return Pod(uid, namespace, name, sandbox.pod_cgroup, labels, is_static(uid), gpus)


def _labels_of(sandbox: Container) -> dict[str, str]:
    """Return a pod's labels from its bundle or containerd, or none if that does not answer."""
    if sandbox.labels is not None:
        return sandbox.labels
    try:
        info = commands.run([*ctr(), "containers", "info", sandbox.id], 20)
        return dict(json.loads(info)["Labels"])
    except (NodetuneError, ValueError, KeyError, TypeError):
        return {}
