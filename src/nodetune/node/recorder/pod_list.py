"""The node's pods and their tiers, from the agent or else from the runtime."""

from __future__ import annotations

import os
from typing import NamedTuple

from nodetune.model import paths
from nodetune.model.pod import Pod, uid_of_cgroup
from nodetune.model.profile import Tiers
from nodetune.node.linux import files
from nodetune.node.linux.tree import Folder
from nodetune.node.pods import listing
from nodetune.node.pods.container import ContainerWatch
from nodetune.node.tiers.agent.status_file import AgentStatus

_SCAN_S = 5


class ListedPod(NamedTuple):
    name: str  # with its namespace
    cgroup: str
    tier: str
    has_gpu: bool
    qos: str
    is_probe: bool  # one of those that `verify` starts

    @classmethod
    def of(cls, pod: Pod, tier: str) -> ListedPod:
        # A tenant can choose the name, but cannot make a static pod.
        is_probe = pod.static and pod.name.startswith(paths.PROBE_POD_PREFIX)
        return cls(f"{pod.namespace}/{pod.name}", pod.cgroup, tier, pod.has_gpu, pod.qos, is_probe)


class PodList:
    def __init__(self, rules: Tiers, root: str = "") -> None:
        self._rules, self._root = rules, root
        self._finder = listing.PodFinder(root)
        self._status_stamp: tuple[int, int] | None = None
        self._containers = ContainerWatch(Folder(root or "/"))
        self._scan_at = 0.0
        self.by_uid: dict[str, ListedPod] = {}
        self.by_name: dict[str, ListedPod] = {}

    def refresh(self, now_s: float) -> bool:
        """Return whether the pods were listed again."""
        stamp = self._agent_stamp()
        if stamp and stamp == self._status_stamp:
            return False
        if stamp and (status := AgentStatus.load(files.read(self._root + paths.AGENT_STATUS))):
            pods, self._status_stamp = status.pods, stamp
            self._containers.forget()
        elif self._runtime_has_changed(now_s):
            pods = self._finder.with_tiers(self._rules)
            self._status_stamp = None
        else:
            return False
        self.by_uid = {
            uid_of_cgroup(pod.cgroup) or pod.uid: ListedPod.of(pod, tier) for pod, tier in pods
        }
        self.by_name = {pod.name: pod for pod in self.by_uid.values()}
        return True

    def expire(self) -> None:
        """Have the next `refresh` look at the runtime, as when an unlisted pod was seen."""
        self._scan_at = 0

    def _agent_stamp(self) -> tuple[int, int] | None:
        if not os.path.islink(self._root + paths.invocation_link(paths.AGENT_UNIT)):
            return None
        try:
            status = os.stat(self._root + paths.AGENT_STATUS)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def _runtime_has_changed(self, now_s: float) -> bool:
        if now_s < self._scan_at:
            return False
        self._scan_at = now_s + _SCAN_S
        return self._containers.has_changed()
