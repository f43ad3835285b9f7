"""Finds the weight at which a normal pod gets just its request.

No fixed weight does. Linux 6.12 splits a group's weight over the CPUs on which it is busy, and 7.3
scales it by the runnable tasks, so a weight that suits many threads starves a few.
"""

from __future__ import annotations

from collections.abc import Mapping

from nodetune.model.tiers import CPUS_PER_WEIGHT, TieredPod
from nodetune.node.tiers.policy.weights import settings

# As multiples of the request. Between 1 and the most, the weight is left alone.
_AIM, _MOST = 1.05, 1.1


def next_kept(
    pods: Mapping[str, TieredPod], used_cpus: Mapping[str, float], mode: str, cpus: int
) -> dict[str, float]:
    """Return the next `kept` of the measured pods, from what they used with their present one.

    A pod that keeps its whole weight is left out.
    """
    present = settings(pods, mode, cpus)
    whole = settings({key: pod._replace(kept=1.0) for key, pod in pods.items()}, mode, cpus)
    found = {}
    for key, used in used_cpus.items():
        # The part in force, which rounding and the least weight can hold above `kept`.
        kept = present[key].weight / whole[key].weight
        of_request = used / (pods[key].weight * CPUS_PER_WEIGHT)
        if of_request > _MOST:
            # A share falls no faster than the weight, so this cannot take it below the request.
            kept *= _AIM / of_request
        elif of_request < 1:
            # It rises no faster either, so the step up is larger.
            kept = kept * (_AIM / of_request) ** 3 if of_request > 0 else 1.0
        if kept < 1:
            found[key] = kept
    return found
