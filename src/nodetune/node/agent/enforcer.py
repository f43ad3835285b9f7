"""Keeps pods' cgroups as the tier policy wants them, and remembers how they were."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from nodetune import tiers
from nodetune.model.pod import Pod
from nodetune.model.profile import Tiers
from nodetune.node.agent.originals import Originals
from nodetune.node.cgroups import Cgroups
from nodetune.tiers import Setting

log = logging.getLogger(__name__)


class Enforcer:
    """Pods are keyed by cgroup, which outlives any one sandbox and ends with the pod."""

    def __init__(
        self,
        rules: Tiers,
        cgroups: Cgroups,
        originals: Originals,
        persist: Callable[[str, Setting], None],
    ) -> None:
        self._rules = rules
        self._cgroups = cgroups
        self._originals = originals
        self._persist = persist
        self._live: dict[str, Setting] = {}
        self._settled = True
        self.pods: dict[str, Pod] = {}
        self.tiers: dict[str, str] = {}
        self.revision = 0  # rises when the pods or their tiers change

    def pod_changed(self, pod: Pod) -> None:
        """Sets this pod alone, since the runtime waits. `settle` brings the others into line."""
        if self._learn(pod):
            self._write([pod.cgroup])

    def synchronized(self, pods: list[Pod]) -> None:
        for pod in pods:
            self._learn(pod)
        self.reconcile()

    def sandbox_removed(self, pod: Pod) -> None:
        self._observe(pod.cgroup)

    def settle(self) -> None:
        if not self._settled:
            self._write(list(self.pods))
            self._settled = True

    def reconcile(self) -> None:
        for cgroup in list(self.pods):
            self._observe(cgroup)
        self._originals.keep_only(self._cgroups.exists)
        self._settled = False
        self.settle()

    def release(self) -> None:
        for cgroup in self._originals.cgroups():
            live = self._cgroups.read(cgroup)
            if live:
                self._set(cgroup, self._originals.of(cgroup, live))
        self._originals.keep_only(lambda cgroup: False)

    def _learn(self, pod: Pod) -> bool:
        if not self._observe(pod.cgroup):
            return False
        known = self.pods.get(pod.cgroup)
        if known and known.has_gpu:  # its other containers, which have none, change nothing
            pod = replace(pod, has_gpu=True)
        label = self._rules.label
        pod = replace(pod, labels={label: pod.labels[label]} if label in pod.labels else {})
        if pod != known:
            self.pods[pod.cgroup], self.tiers[pod.cgroup] = pod, tiers.tier_of(pod, self._rules)
            self.revision += 1
        return True

    def _observe(self, cgroup: str) -> bool:
        """Reads the cgroup afresh, and forgets the pod if it has gone."""
        self._settled = False
        live = self._cgroups.read(cgroup)
        if live:
            self._live[cgroup] = live
            return True
        if cgroup in self.pods:
            self.revision += 1
        for table in (self.pods, self.tiers, self._live):
            table.pop(cgroup, None)
        self._originals.forget(cgroup)
        return False

    def _write(self, cgroups: list[str]) -> None:
        original = {cgroup: self._originals.of(cgroup, live) for cgroup, live in self._live.items()}
        wanted = tiers.settings(self.tiers, {key: value.weight for key, value in original.items()})
        due = {}
        for cgroup in cgroups:
            target, live = wanted.get(cgroup, original[cgroup]), self._live[cgroup]
            if target.idle != live.idle or (not target.idle and target.weight != live.weight):
                due[cgroup] = target
                self._originals.note(cgroup, original[cgroup], target)
        self._originals.save()
        for cgroup, target in due.items():
            self._set(cgroup, target)

    def _set(self, cgroup: str, setting: Setting) -> None:
        try:
            self._cgroups.write(cgroup, setting)
        except OSError as error:
            if self._cgroups.exists(cgroup):
                log.warning("cannot set %s: %s", cgroup, error)
            return
        if cgroup in self.pods:
            self._live[cgroup] = setting
        self._persist(cgroup, setting)
