"""Scores a pod's placement on a shared GPU, by the three schemes of Kube-Knots."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

PACKING, CORRELATION, PREDICTION = SCHEMES = ("packing", "correlation", "prediction")
MINUTES = 60
# A scheduler's scores run from 0 to 10.
UNSAFE, UNUSED_NODE, UNUSED_GPU, _EMPTIEST, _FULLEST = 0, 1, 2, 3, 10
_MOST_CORRELATION = 0.5
_FEWEST_POINTS, _STEPS_AHEAD = 5, 10
_FLAT = 0.01


class MemoryProfile(NamedTuple):
    """A workload's GPU memory for each pod, in MiB."""

    p90: float
    peak: float
    pattern: tuple[float, ...] | None  # centred and of length 1; None where it is flat or unknown

    @classmethod
    def of(cls, by_minute: Mapping[int, float], minute: int) -> "MemoryProfile":
        ordered = sorted(by_minute.values())
        p90 = ordered[math.ceil(0.9 * len(ordered)) - 1]
        hour = [by_minute.get(m) for m in range(minute - MINUTES + 1, minute + 1)]
        known = [mib for mib in hour if mib is not None]
        if len(known) < _FEWEST_POINTS or max(known) - min(known) <= _FLAT * max(known):
            return cls(p90, ordered[-1], None)
        mean = sum(known) / len(known)
        centred = [0 if mib is None else mib - mean for mib in hour]
        length = math.hypot(*centred)
        return cls(p90, ordered[-1], tuple(value / length for value in centred))


class GpuMemoryDemand(NamedTuple):
    declared_mib: float | None
    profile: MemoryProfile | None

    def size(self, scheme: str, share_mib: float) -> float:
        if self.profile and scheme != PACKING:
            return self.profile.p90
        return self.declared_mib or share_mib


class Slot(NamedTuple):
    """The GPU that a node's next pod would share."""

    total_mib: float
    share_mib: float  # for a pod that nothing is known of
    reserved_mib: float
    patterns: tuple[tuple[float, ...], ...]
    forecast_mib: float

    @classmethod
    def of(
        cls,
        scheme: str,
        gpus: Sequence[tuple[Sequence[GpuMemoryDemand], float]],
        total_mib: float,
        share_mib: float,
    ) -> "Slot | None":
        """Build it from each GPU's demands and forecast. Return None if a GPU is unused.

        The device plugin picks any GPU with the fewest pods, so this takes the worst of those.
        """
        fewest = min(len(demands) for demands, _ in gpus)
        likely = [gpu for gpu in gpus if len(gpu[0]) == fewest]
        if not fewest:
            return None
        reserved = max(sum(t.size(scheme, share_mib) for t in demands) for demands, _ in likely)
        profiles = (demand.profile for demands, _ in likely for demand in demands)
        patterns = tuple({p.pattern for p in profiles if p and p.pattern})
        return cls(total_mib, share_mib, reserved, patterns, max(ahead for _, ahead in likely))


def score(scheme: str, demand: GpuMemoryDemand, slot: Slot) -> int:
    """Score a placement from 0 to 10. A fuller GPU scores higher, so that others stay free."""
    size = demand.size(scheme, slot.share_mib)
    fill = (slot.reserved_mib + size) / slot.total_mib
    if fill <= 1 and (scheme == PACKING or not _peaks_together(demand, slot)):
        return _EMPTIEST + round((_FULLEST - _EMPTIEST) * fill)
    peak = demand.profile.peak if demand.profile else size
    room_ahead = scheme == PREDICTION and slot.forecast_mib + peak <= slot.total_mib
    return _EMPTIEST if room_ahead else UNSAFE


def forecast(series: Sequence[float]) -> float:
    """Return an AR(1) model's highest value over the next steps, plus two deviations."""
    if len(series) < _FEWEST_POINTS:
        return math.inf
    mean = sum(series) / len(series)
    centred = [value - mean for value in series]
    variance = sum(value * value for value in centred) / len(centred)
    if not variance:
        return mean
    lag = sum(a * b for a, b in pairwise(centred)) / len(centred) / variance
    if lag <= 0:  # the last value says nothing of the next
        return max(series)
    return max(
        mean + lag**step * centred[-1] + 2 * math.sqrt(variance * (1 - lag ** (2 * step)))
        for step in range(_STEPS_AHEAD + 1)
    )


def _peaks_together(demand: GpuMemoryDemand, slot: Slot) -> bool:
    own = demand.profile and demand.profile.pattern
    # Between centred vectors of length 1, this is Pearson's correlation.
    return bool(own) and any(
        1 - math.dist(own or (), other) ** 2 / 2 >= _MOST_CORRELATION for other in slot.patterns
    )
