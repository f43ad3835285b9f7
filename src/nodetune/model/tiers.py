"""The tiers and modes, and which tier a pod is in. `weights` has the policy that uses them."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from nodetune.model.pod import Pod
from nodetune.model.profile import Tiers

CRITICAL, SYSTEM, NORMAL, BATCH = "critical", "system", "normal", "batch"
MIN_WEIGHT, MAX_WEIGHT = 1, 10000
# The modes: raise critical and system pods, or lower the others with or without cpu.idle.
RAISE, LOWER, LOWER_NO_IDLE = "raise", "lower", "lower-no-idle"
_IDLE_WEIGHT = 0.3  # the kernel gives an idle group 3 where a weight of 100 is 1024
CPUS_PER_WEIGHT = 256 / MAX_WEIGHT  # as the kubelet converts a request, which it rounds up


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
    kept: float = 1.0  # the part of its weight that a normal pod needs to get its request
    stopping: bool = False
    starved_threads: int = 0

    @property
    def yields(self) -> bool:
        """Whether it gets only the CPU that nobody else uses."""
        return self.tier == BATCH and not (self.stopping or self.starved_threads)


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


def batch_setting(mode: str) -> Setting:
    return Setting(MIN_WEIGHT, idle=mode != LOWER_NO_IDLE)


def _among(namespace: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(namespace, pattern) for pattern in patterns)
