"""Keeps pods' cgroups as the tier policy wants them, and remembers how they were."""

from __future__ import annotations

import logging
from dataclasses import replace

from nodetune.model import tiers
from nodetune.model.pod import Pod
from nodetune.model.profile import Tiers
from nodetune.model.tiers import LOWER_NO_IDLE, RAISE, WHILE_RESIZING, Setting, TieredPod
from nodetune.node.pods.cgroups import Cgroups, online_cpus
from nodetune.node.tiers.agent.demand import DemandMeter
from nodetune.node.tiers.agent.originals import Originals
from nodetune.node.tiers.agent.resizes import RETRY_WITHIN_S, ResizeWatcher
from nodetune.node.tiers.agent.systemd import UnitWeights
from nodetune.node.tiers.policy.weights import settings

log = logging.getLogger(__name__)


class Enforcer:
    """Applies tiers to pods. They are keyed by cgroup, which outlives any one sandbox."""

    def __init__(
        self,
        rules: Tiers,
        cgroups: Cgroups,
        originals: Originals,
        units: UnitWeights,
        mode: str,
        root: str = "",
    ) -> None:
        self._rules = rules
        self._cgroups = cgroups
        self._originals = originals
        self._units = units
        self._mode = mode
        self._root = root
        self._cpus = len(online_cpus(root))
        self._resizes = ResizeWatcher(cgroups.root)
        # An agent that was killed may not have told systemd, so these are written once anyway.
        self._inherited = set(originals.cgroups())
        self._live: dict[str, Setting] = {}
        self._tiered: dict[str, TieredPod] = {}  # as the policy last saw them
        self._settled = True
        self.demand = DemandMeter(cgroups, root)
        self.pods: dict[str, Pod] = {}
        self.tiers: dict[str, str] = {}
        self.resizing: dict[str, float] = {}  # batch pods that are not idle, and until when
        self.revision = 0  # rises when the pods or their tiers change
        self._lower_unknown_pods()

    def set_mode(self, mode: str) -> None:
        if mode != self._mode:
            self._mode = mode
            self._lower_unknown_pods()
            self.reconcile()

    def kubelet_weight(self, cgroup: str) -> int:
        return self._originals.of(cgroup, self._live[cgroup]).weight

    def pod_changed(self, pod: Pod) -> None:
        """Set this pod alone, since the runtime waits. `settle` updates the others."""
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
        self._cpus = len(online_cpus(self._root))
        for cgroup in list(self.pods):
            self._observe(cgroup)
        self._settled = False
        self.settle()
        for cgroup, live in self._live.items():
            if cgroup not in self.resizing and self._units.is_current(cgroup):
                self._originals.forget_earlier_weights(cgroup, live)
        self._originals.keep_only(self._cgroups.exists)

    def forget_ended_pods(self) -> None:
        """Drop pods whose cgroup is gone. The runtime reports their removal much later."""
        for cgroup in [cgroup for cgroup in self.pods if not self._cgroups.exists(cgroup)]:
            self._observe(cgroup)
        self.settle()

    def follow_demand(self, now: float) -> None:
        """Keep normal pods' requests, and give batch pods the CPU to end or to take a turn."""
        self.settle()
        if self.demand.measure(self._tiered, self._mode, self._cpus, now):
            self._settled = False
            self.settle()

    def allow_resizes(self, now: float) -> None:
        """Swap cpu.idle for the lowest weight on pods that the kubelet is failing to resize."""
        for cgroup, until in list(self.resizing.items()):
            if now > until or self._cgroups.read(cgroup) != WHILE_RESIZING:
                self._end_resize(cgroup)
                self._observe(cgroup)
        idle = {cgroup for cgroup, live in self._live.items() if live.idle}
        for cgroup in self._resizes.blocked(idle, now):
            if self._observe(cgroup) and self._live[cgroup].idle:
                log.info("clearing cpu.idle on %s until the kubelet has resized it", cgroup)
                self.resizing[cgroup] = now + RETRY_WITHIN_S
                self.revision += 1
        self.settle()

    def _end_resize(self, cgroup: str) -> None:
        if self.resizing.pop(cgroup, None):
            self.revision += 1

    def _lower_unknown_pods(self) -> None:
        """Undo what the kubelet must not read, without waiting for the runtime to list its pods."""
        if self._mode == RAISE:
            return
        for cgroup in set(self._originals.cgroups()) - self.pods.keys():
            live = self._cgroups.read(cgroup)
            if live is None:
                continue
            original = self._originals.of(cgroup, live)
            if live.idle and self._mode == LOWER_NO_IDLE:
                self._apply({cgroup: tiers.batch_setting(self._mode)}, {cgroup: original})
            elif not live.idle and live.weight > original.weight:
                self._apply({cgroup: original}, {cgroup: original})

    def _learn(self, pod: Pod) -> bool:
        if not self._observe(pod.cgroup):
            return False
        known = self.pods.get(pod.cgroup)
        if known and known.has_gpu:  # its other containers, which have none, change nothing
            pod = replace(pod, gpus=sorted({*known.gpus, *pod.gpus}))
        label = self._rules.label
        pod = replace(pod, labels={label: pod.labels[label]} if label in pod.labels else {})
        if pod != known:
            self.pods[pod.cgroup], self.tiers[pod.cgroup] = pod, tiers.tier_of(pod, self._rules)
            self.revision += 1
        return True

    def _observe(self, cgroup: str) -> bool:
        """Reread the cgroup. If it is gone, forget the pod and return False."""
        self._settled = False
        live = self._cgroups.read(cgroup)
        if live is None or not (live.idle or live == WHILE_RESIZING):
            self._end_resize(cgroup)
        if live:
            self._live[cgroup] = live
            return True
        if cgroup in self.pods:
            self.revision += 1
        for table in (self.pods, self.tiers, self._live):
            table.pop(cgroup, None)
        self._inherited.discard(cgroup)
        self._originals.forget(cgroup)
        return False

    def _write(self, cgroups: list[str]) -> None:
        due, originals = self._due(cgroups)
        # A resize gives a pod its new weight with no event after it, and that must not be lost.
        resized = [cgroup for cgroup in due if self._cgroups.read(cgroup) != self._live[cgroup]]
        if resized:
            for cgroup in resized:
                self._observe(cgroup)
            due, originals = self._due([cgroup for cgroup in cgroups if cgroup in self.pods])
        self._apply(due, originals)

    def _due(self, cgroups: list[str]) -> tuple[dict[str, Setting], dict[str, Setting]]:
        """Return the settings that these cgroups lack, and every pod's original."""
        originals = {key: self._originals.of(key, live) for key, live in self._live.items()}
        self._tiered = self._tiered_pods(originals)
        wanted = {
            **originals,
            **settings(self._tiered, self._mode, self._cpus),
            **dict.fromkeys(self.resizing, WHILE_RESIZING),
        }
        due = {
            key: wanted[key]
            for key in cgroups
            if wanted[key].in_force != self._live[key].in_force or key in self._inherited
        }
        return due, originals

    def _tiered_pods(self, originals: dict[str, Setting]) -> dict[str, TieredPod]:
        stopping = self.demand.stopping
        return {
            cgroup: TieredPod(
                self.tiers[cgroup],
                pod.qos,
                originals[cgroup].weight,
                self.demand.kept.get(cgroup, 1.0),
                cgroup in stopping,
                self.demand.starved_threads.get(cgroup, 0),
            )
            for cgroup, pod in self.pods.items()
        }

    def _apply(self, due: dict[str, Setting], originals: dict[str, Setting]) -> None:
        for cgroup, setting in due.items():
            self._originals.note(cgroup, originals[cgroup], setting)
        self._originals.save()
        for cgroup, setting in due.items():
            try:
                self._cgroups.write(cgroup, setting)
            except OSError as error:
                if self._cgroups.exists(cgroup):
                    log.warning("cannot set %s: %s", cgroup, error)
                continue
            self._inherited.discard(cgroup)
            if cgroup in self.pods:
                self._live[cgroup] = setting
            # During a resize the unit holds the kubelet's new weight.
            if cgroup not in self.resizing:
                self._units.set(cgroup, setting)
