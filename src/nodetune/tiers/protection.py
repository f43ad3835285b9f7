"""How far tiers can protect a critical pod from its neighbours, and what would help."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nodetune.model.pod import Pod
from nodetune.tiers import BATCH, CRITICAL, NORMAL

PROTECTED, PARTIAL, UNPROTECTED = "protected", "partial", "unprotected"
_IDLE_WEIGHT = 0.3  # the kernel gives an idle group 3 where a weight of 100 is 1024
_MOST_LEAK = 0.03


class Placed(NamedTuple):
    pod: Pod
    tier: str
    weight: int  # the kubelet's
    exclusive: bool = False  # it has CPUs to itself
    throttled: bool = False  # by its own CPU limit


class Rating(NamedTuple):
    protection: str
    reason: str
    fix: str = ""


def rate(subject: Placed, others: Sequence[Placed]) -> Rating:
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
                f"make this pod Guaranteed, or put {name} in the batch tier",
            )
    if subject.pod.qos == "Burstable" and (leak := _leak_from_burstable(others)) > _MOST_LEAK:
        return Rating(
            PARTIAL,
            f"batch and BestEffort pods outside its QoS class keep {leak:.0%} of a contended CPU",
            "raise its CPU request, or make it Guaranteed",
        )
    return Rating(PROTECTED, "its neighbours yield to it")


def _leak_from_burstable(pods: Sequence[Placed]) -> float:
    """Idle is a tiny share and not zero, which tells against a class that requests little."""
    burstable = sum(placed.weight for placed in pods if placed.pod.qos == "Burstable")
    idle = [p for p in pods if p.pod.qos == "Guaranteed" and p.tier == BATCH and not p.exclusive]
    outside = _IDLE_WEIGHT * len(idle) + any(placed.pod.qos == "BestEffort" for placed in pods)
    return outside / (outside + burstable) if outside else 0.0
