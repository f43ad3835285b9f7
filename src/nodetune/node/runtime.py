"""Finds running pods in containerd's state on disk, for when NRI cannot tell us."""

from __future__ import annotations

import glob
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nodetune.errors import NodetuneError
from nodetune.model.pod import Pod, cgroup_of_parent, uid_of_cgroup
from nodetune.node import commands, files
from nodetune.tiers.gpu import has_gpu

BUNDLES = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
_CRI = "io.kubernetes.cri"


@dataclass(frozen=True)
class Container:
    id: str
    pod_cgroup: str
    cgroup: str
    spec: dict[str, Any]  # the OCI runtime specification

    def annotation(self, name: str) -> str:
        return str((self.spec.get("annotations") or {}).get(f"{_CRI}.{name}", ""))

    @property
    def is_sandbox(self) -> bool:
        return self.annotation("container-type") == "sandbox"

    @property
    def has_gpu(self) -> bool:
        devices = [device["path"] for device in self.spec["linux"].get("devices") or []]
        return has_gpu(self.spec.get("process", {}).get("env") or [], devices, [])


def containers(bundles: str = BUNDLES) -> Iterator[Container]:
    for path in sorted(glob.glob(f"{bundles}/*/config.json")):
        try:
            spec = json.loads(files.read(path))
            cgroups_path = spec["linux"]["cgroupsPath"]
        except (ValueError, KeyError):  # it is being written or removed
            continue
        if ":" in cgroups_path:
            parent, prefix, name = cgroups_path.split(":", 2)
            leaf = f"{prefix}-{name}.scope"
        else:
            parent, _, leaf = cgroups_path.rpartition("/")
        pod_cgroup = cgroup_of_parent(parent)
        if uid_of_cgroup(pod_cgroup):
            yield Container(path.split("/")[-2], pod_cgroup, f"{pod_cgroup}/{leaf}", spec)


class PodFinder:
    def __init__(self, bundles: str = BUNDLES) -> None:
        self._bundles = bundles
        self._labels: dict[str, dict[str, str]] = {}

    def find(self, known: frozenset[str] = frozenset()) -> list[Pod]:
        """The running pods, but for those whose UID is known."""
        found = [c for c in containers(self._bundles) if uid_of_cgroup(c.pod_cgroup) not in known]
        with_gpu = {container.pod_cgroup for container in found if container.has_gpu}
        sandboxes = [container for container in found if container.is_sandbox]
        self._labels = {
            sandbox.id: self._labels.get(sandbox.id) or _labels_of(sandbox) for sandbox in sandboxes
        }
        return [
            replace(
                _pod_of(sandbox, self._labels[sandbox.id]), has_gpu=sandbox.pod_cgroup in with_gpu
            )
            for sandbox in sandboxes
        ]


def _pod_of(sandbox: Container, labels: dict[str, str]) -> Pod:
    uid = uid_of_cgroup(sandbox.pod_cgroup) or ""
    namespace, name = sandbox.annotation("sandbox-namespace"), sandbox.annotation("sandbox-name")
    # The kubelet makes a static pod's UID from a hash, which has no dashes.
    return Pod(uid, namespace, name, sandbox.pod_cgroup, labels, static="-" not in uid)


def _labels_of(sandbox: Container) -> dict[str, str]:
    """Labels are in containerd's database only. An empty answer is asked for again next time."""
    try:
        info = commands.run(["ctr", "-n", "k8s.io", "containers", "info", sandbox.id], 20)
        return dict(json.loads(info)["Labels"])
    except (NodetuneError, ValueError, KeyError, TypeError):
        return {}
