"""A node's pods -> their tiers and cgroup settings. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from nodetune.model.pod import Pod
from nodetune.model.profile import Tiers

CRITICAL, SYSTEM, NORMAL, BATCH = "critical", "system", "normal", "batch"
MAX_WEIGHT = 10000


class Setting(NamedTuple):
    """cpu.weight and cpu.idle. An idle cgroup's weight is not in force."""

    weight: int
    idle: bool = False


def tier_of(pod: Pod, rules: Tiers) -> str:
    label = pod.labels.get(rules.label, "").lower()
    # Labels and GPU requests belong to the tenant; the lists of namespaces to the operator.
    claims = label == CRITICAL or (pod.has_gpu and rules.gpu_pods == CRITICAL)
    may_claim = _among(pod.namespace, rules.may_claim_critical)
    if _among(pod.namespace, rules.system_namespaces):
        return CRITICAL if label == CRITICAL and may_claim else SYSTEM
    if label in (BATCH, NORMAL) and not _among(pod.namespace, rules.batch_namespaces):
        return label
    if label == BATCH:
        return BATCH
    if label == CRITICAL and may_claim:
        return CRITICAL
    if _among(pod.namespace, rules.batch_namespaces) and not pod.static:
        return BATCH
    if _among(pod.namespace, rules.critical_namespaces) or (claims and may_claim):
        return CRITICAL
    return NORMAL


def settings(tiers: Mapping[str, str], weights: Mapping[str, int]) -> dict[str, Setting]:
    """From each pod's tier and the kubelet's weight for it, what to set. The rest is left."""
    wanted = {pod: Setting(weights[pod], idle=True) for pod, tier in tiers.items() if tier == BATCH}
    if CRITICAL in tiers.values():
        # One factor for all keeps the proportions that the pods' requests asked for.
        raised = [pod for pod, tier in tiers.items() if tier in (CRITICAL, SYSTEM)]
        largest = max(weights[pod] for pod in raised)
        wanted.update({pod: Setting(weights[pod] * MAX_WEIGHT // largest) for pod in raised})
    return wanted


def _among(namespace: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(namespace, pattern) for pattern in patterns)
