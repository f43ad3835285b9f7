"""Works out pods' cgroup settings.

A tier hands out only spare CPU. Pods that are not batch keep the proportions of their requests,
until a normal pod takes more than its request beside a critical one. It is then lowered, at most to
where critical and system pods share all that the others did not request.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from nodetune.model.tiers import (
    BATCH,
    CPUS_PER_WEIGHT,
    CRITICAL,
    MAX_WEIGHT,
    MIN_WEIGHT,
    NORMAL,
    RAISE,
    SYSTEM,
    Setting,
    TieredPod,
    batch_setting,
)

_WEIGHT_PER_STARVED_THREAD = 0.001  # of its siblings' weight: several time slices in 15 s
_FLOAT_ERROR = 1e-6


def settings(pods: Mapping[str, TieredPod], mode: str, cpus: int) -> dict[str, Setting]:
    """Return every pod's setting, on a node with that many CPUs."""
    factors = _factors(pods.values()) if mode == RAISE else {}
    least = least_kept(pods, mode, cpus)
    yielding = batch_setting(mode)

    wanted = {}
    for key, pod in pods.items():
        factor = factors.get(pod.qos, 1)
        # Rounding favours the request.
        if pod.tier in (CRITICAL, SYSTEM):
            wanted[key] = Setting(math.floor(pod.weight * factor + _FLOAT_ERROR))
        elif pod.tier == NORMAL:
            kept = max(pod.kept, least.get(key, 1))
            wanted[key] = _rounded_up(pod.weight * kept * factor)
        elif pod.yields:
            wanted[key] = yielding
        else:
            wanted[key] = _rounded_up(_weight_to_move_on(pod, pods.values()) * factor)
    return wanted


def least_kept(pods: Mapping[str, TieredPod], mode: str, cpus: int) -> dict[str, float]:
    """Return the normal pods that may be lowered, each with the least part of its weight to keep.

    At that part it gets just its request, if every pod is busy on every CPU.
    """
    # Weights count between siblings. A Guaranteed pod's limit already holds it to its request.
    burstable = {key: pod for key, pod in pods.items() if pod.qos == "Burstable"}
    if not any(pod.tier == CRITICAL for pod in burstable.values()):
        return {}
    normal = {key: pod.weight for key, pod in burstable.items() if pod.tier == NORMAL}
    favoured = sum(pod.weight for pod in burstable.values() if pod.tier in (CRITICAL, SYSTEM))
    guaranteed = sum(p.weight for p in pods.values() if p.qos == "Guaranteed" and p.tier != BATCH)
    spare = cpus / CPUS_PER_WEIGHT - sum(normal.values()) - guaranteed
    # Batch pods' small weights take a part of the spare CPU too.
    batch_pods = sum(pod.tier == BATCH for pod in burstable.values())
    factor = _factors(pods.values())["Burstable"] if mode == RAISE else 1
    takers = favoured + batch_pods * batch_setting(mode).in_force / factor
    return dict.fromkeys(normal, takers / spare) if spare > takers else {}


def _rounded_up(weight: float) -> Setting:
    return Setting(min(max(math.ceil(weight - _FLOAT_ERROR), MIN_WEIGHT), MAX_WEIGHT))


def _weight_to_move_on(batch: TieredPod, pods: Collection[TieredPod]) -> float:
    """Return the unraised weight of a batch pod that is stopping, or has starved threads."""
    siblings = sum(pod.weight for pod in pods if pod.qos == batch.qos and pod.tier != BATCH)
    if batch.stopping or not siblings:
        return batch.weight
    return min(batch.weight, siblings * batch.starved_threads * _WEIGHT_PER_STARVED_THREAD)


def _factors(pods: Collection[TieredPod]) -> dict[str, float]:
    """Return the factor that lifts a QoS class's pods over batch ones, if one is critical."""
    factors = {}
    for qos in {pod.qos for pod in pods if pod.tier == CRITICAL}:
        largest = max(pod.weight for pod in pods if pod.qos == qos and pod.tier != BATCH)
        factors[qos] = MAX_WEIGHT / largest
    if "Guaranteed" not in factors:
        return factors

    # Guaranteed pods compete with the other classes as wholes, whose weights are the kubelet's.
    # So they may gain only as much as Burstable pods do from the requests of batch siblings.
    outside = [pod for pod in pods if pod.qos != "Guaranteed"]
    whole = sum(pod.weight for pod in outside if pod.qos == "Burstable")
    promised = sum(pod.weight for pod in outside if pod.qos == "Burstable" and pod.tier != BATCH)
    if any(pod.tier == BATCH and not pod.yields for pod in outside):
        del factors["Guaranteed"]
    elif promised:
        factors["Guaranteed"] = min(factors["Guaranteed"], whole / promised)
    return factors
