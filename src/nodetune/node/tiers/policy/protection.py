"""How far tiers can protect a critical pod from its neighbours, and what would help."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nodetune.model.pod import Pod
from nodetune.model.tiers import BATCH, CRITICAL, MIN_WEIGHT, NORMAL, Setting, TieredPod
from nodetune.node.tiers.policy.weights import settings

PROTECTED, PARTIAL, UNPROTECTED = "protected", "partial", "unprotected"
_MOST_LEAK = 0.03
# An idle sibling is preempted at each wake-up, so it takes its share only from a pod that never
# sleeps. The benchmark's targets have been measured at up to 19%.
_MOST_IDLE_LEAK = 0.2
# A QoS class's weight is split less evenly than a pod's. On Linux 6.12 a CPU has had as little as
# 53% of its even part.
_UNEVEN_SPLIT = 0.5


class PodState(NamedTuple):
    pod: Pod
    tier: str
    weight: int  # the kubelet's
    exclusive: bool = False  # it has CPUs to itself
    throttled: bool = False  # by its own CPU limit


class Rating(NamedTuple):
    protection: str
    reason: str
    fix: str = ""


def rate(subject: PodState, others: Sequence[PodState], mode: str, cpus: int) -> Rating:
    """Rate a critical pod by the worst that its neighbours can do. `others` includes it."""
    if subject.pod.qos == "BestEffort":
        return Rating(
            UNPROTECTED,
            "it is BestEffort, and the kubelet gives that whole class the lowest weight",
            "give it a CPU request",
        )
    if subject.throttled:
        return Rating(PARTIAL, "its own CPU limit throttles it", "raise or remove the limit")
    if subject.exclusive:
        return Rating(PROTECTED, "it has CPUs to itself")
    for other in others:
        if other.pod.qos != "Guaranteed" or other.pod.uid == subject.pod.uid:
            continue
        name = f"{other.pod.namespace}/{other.pod.name}"
        if other.exclusive and other.tier == BATCH:
            return Rating(
                PARTIAL,
                f"the batch pod {name} holds CPUs to itself, and no tier takes them back",
                f"make {name} Burstable",
            )
        # Weights count between siblings only, and the Burstable class's is the kubelet's.
        competes = not other.exclusive and other.tier in (NORMAL, CRITICAL)
        if competes and subject.pod.qos == "Burstable":
            return Rating(
                PARTIAL,
                f"the Guaranteed pod {name} competes with the whole Burstable class",
                f"make this pod Guaranteed in whole cores, or put {name} in the batch tier",
            )
    return _rate_by_weights(subject, others, mode, cpus)


def _rate_by_weights(subject: PodState, pods: Sequence[PodState], mode: str, cpus: int) -> Rating:
    contests = _contests(subject, pods, mode, cpus)
    share = share_at_wake_up = 1.0
    for own, rivals in contests:
        # Linux 6.12 splits a weight over the CPUs on which its group is busy. At worst the pod is
        # busy on all, and its neighbours on one. Later kernels give it more.
        on_one_cpu = own / max(cpus, 1)
        share *= on_one_cpu / (on_one_cpu + sum(rival.in_force for rival in rivals))
        not_idle = sum(rival.weight for rival in rivals if not rival.idle)
        share_at_wake_up *= on_one_cpu / (on_one_cpu + not_idle)
    if share == 1:
        return Rating(PROTECTED, "its neighbours yield to it")

    kept = f"keep up to {math.ceil(100 * (1 - share))}% of a CPU that it wants all the time"
    whole_cores = "make it Guaranteed in whole cores, under the static CPU manager policy"
    if 1 - share_at_wake_up <= _MOST_LEAK and 1 - share <= _MOST_IDLE_LEAK:
        return Rating(PROTECTED, f"its neighbours yield to it, but {kept}")
    if any(p.tier == NORMAL and p.pod.qos != "BestEffort" and not p.exclusive for p in pods):
        reason = f"normal pods' requests come first, so its neighbours {kept}"
        return Rating(PARTIAL, reason, f"put them in the batch tier, or {whole_cores}")
    reason = f"its weight is too close to its neighbours', which {kept}"
    return Rating(PARTIAL, reason, f"raise its CPU request, or {whole_cores}")


def _contests(
    subject: PodState, pods: Sequence[PodState], mode: str, cpus: int
) -> list[tuple[float, list[Setting]]]:
    """Return, for each level of cgroups, the subject's weight and those of its rivals there."""
    tiered = {each.pod.uid: TieredPod(each.tier, each.pod.qos, each.weight) for each in pods}
    wanted = settings(tiered, mode, cpus)
    rivals: dict[str, list[Setting]] = {"Guaranteed": [], "Burstable": [], "BestEffort": []}
    for each in pods:
        if each.tier in (NORMAL, BATCH) and not each.exclusive:
            rivals[each.pod.qos].append(wanted[each.pod.uid])

    own = wanted[subject.pod.uid].weight
    burstable_class = sum(each.weight for each in pods if each.pod.qos == "Burstable")
    at_top = list(rivals["Guaranteed"])
    if rivals["BestEffort"]:
        at_top.append(Setting(MIN_WEIGHT))
    if subject.pod.qos == "Burstable":
        return [(burstable_class * _UNEVEN_SPLIT, at_top), (own, rivals["Burstable"])]
    if rivals["Burstable"]:
        at_top.append(Setting(burstable_class))
    return [(own, at_top)]
