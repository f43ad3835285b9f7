"""Works out pods' cgroup settings.

A tier hands out only spare CPU. Pods that are not batch keep the proportions of their requests,
until a normal pod takes more than its request beside a critical one. It is then lowered, at most to
where critical and system pods share all that the others did not request.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping

from nodetune.tiers import (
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


def settings(pods: Mapping[str, TieredPod], mode: str, cpus: int) -> dict[str, Setting]:
    """Return every pod's setting, on a node with that many CPUs."""
    factors = _factors(pods.values()) if mode == RAISE else {}
    least = least_kept(pods, mode, cpus)
    class_weights: Counter[str] = Counter()
    for pod in pods.values():
        if pod.tier != BATCH:
            class_weights[pod.qos] += pod.weight

    wanted = {}
    for key, pod in pods.items():
        if pod.yields:
            wanted[key] = batch_setting(mode)
            continue
        weight: float = pod.weight
        if key in least:
            weight *= max(pod.kept, least[key])
        elif pod.tier == BATCH and not pod.stopping and class_weights[pod.qos]:
            enough = class_weights[pod.qos] * pod.starved_threads * _WEIGHT_PER_STARVED_THREAD
            weight = min(weight, enough)
        raised = round(weight * factors.get(pod.qos, 1), 6)  # without the error of floats
        # Rounding favours the request.
        rounded = math.floor(raised) if pod.tier in (CRITICAL, SYSTEM) else math.ceil(raised)
        wanted[key] = Setting(min(max(rounded, MIN_WEIGHT), MAX_WEIGHT))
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
