"""Assigns pods to tiers, and works out their cgroup settings."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from nodetune.model.pod import Pod
from nodetune.model.profile import Tiers

CRITICAL, SYSTEM, NORMAL, BATCH = "critical", "system", "normal", "batch"
MIN_WEIGHT, MAX_WEIGHT = 1, 10000
# The modes: raise critical and system pods, or lower the others with or without cpu.idle.
RAISE, LOWER, LOWER_NO_IDLE = "raise", "lower", "lower-no-idle"
_IDLE_WEIGHT = 0.3  # the kernel gives an idle group 3 where a weight of 100 is 1024
_NORMAL_OVER_BATCH = 10


class Setting(NamedTuple):
    """cpu.weight and cpu.idle. An idle cgroup's weight is not in force."""

    weight: int
    idle: bool = False

    @property
    def in_force(self) -> float:
        """The weight that the scheduler uses."""
        return _IDLE_WEIGHT if self.idle else self.weight

    def __str__(self) -> str:
        return "cpu.idle 1" if self.idle else f"cpu.idle 0 and cpu.weight {self.weight}"


# An idle cgroup refuses a weight, so a batch pod has this while the kubelet resizes it.
WHILE_RESIZING = Setting(MIN_WEIGHT)


class TieredPod(NamedTuple):
    tier: str
    qos: str
    weight: int  # the kubelet's


def tier_of(pod: Pod, rules: Tiers) -> str:
    label = pod.labels.get(rules.label, "").lower()
    # Labels and GPU requests come from a pod's owner, the lists of namespaces from the operator.
    claims = label == CRITICAL or (pod.has_gpu and rules.gpu_pods == CRITICAL)
    may_claim = _among(pod.namespace, rules.may_claim_critical)
    if _among(pod.namespace, rules.system_namespaces):
        return CRITICAL if label == CRITICAL and may_claim else SYSTEM
    if label == BATCH or (label == NORMAL and not _among(pod.namespace, rules.batch_namespaces)):
        return label
    if label == CRITICAL and may_claim:
        return CRITICAL
    if _among(pod.namespace, rules.batch_namespaces) and not pod.static:
        return BATCH
    if _among(pod.namespace, rules.critical_namespaces) or (claims and may_claim):
        return CRITICAL
    return NORMAL


def settings(pods: Mapping[str, TieredPod], mode: str) -> dict[str, Setting]:
    """Return the settings of the pods that tiers change. The others keep the kubelet's."""
    wanted = {key: batch_setting(mode) for key, pod in pods.items() if pod.tier == BATCH}
    critical_classes = {pod.qos for pod in pods.values() if pod.tier == CRITICAL}
    if not critical_classes:
        return wanted
    # One factor for all keeps the proportions that the pods' requests asked for.
    favoured = {key: pod.weight for key, pod in pods.items() if pod.tier in (CRITICAL, SYSTEM)}
    largest = max(favoured.values())
    if mode == RAISE:
        wanted.update({key: Setting(w * MAX_WEIGHT // largest) for key, w in favoured.items()})
    elif "Burstable" in critical_classes:
        # Weights count between siblings. In another class, a lower one helps no critical pod.
        siblings = {key: pod for key, pod in pods.items() if pod.qos == "Burstable"}
        wanted.update(_lower_normal_pods(siblings, largest, mode))
    return wanted


def batch_setting(mode: str) -> Setting:
    return Setting(MIN_WEIGHT, idle=mode != LOWER_NO_IDLE)


def _lower_normal_pods(
    siblings: Mapping[str, TieredPod], largest: int, mode: str
) -> dict[str, Setting]:
    """Divide normal pods' weights by the factor that raising would multiply `largest` by."""
    normal = {key: pod.weight for key, pod in siblings.items() if pod.tier == NORMAL}
    batch_pods = sum(pod.tier == BATCH for pod in siblings.values())
    # Batch pods can go no lower, so normal pods stop at a total well above theirs.
    total = sum(normal.values())
    least_total = min(total, batch_pods * round(_NORMAL_OVER_BATCH * batch_setting(mode).in_force))
    return {
        key: Setting(math.ceil(max(weight * largest / MAX_WEIGHT, weight * least_total / total)))
        for key, weight in normal.items()
    }


def _among(namespace: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(namespace, pattern) for pattern in patterns)
