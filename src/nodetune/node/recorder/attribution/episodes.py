"""Gathers a pod's losses into slices of up to a minute, and joins slices into episodes.

Slices are stored, so that a question about a part of a long episode gets that part's figures.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nodetune.node.recorder.attribution.causes import NOBODY, UNKNOWN, Culprit

SLICE_S = 60
# Losses of one cause that are closer than this are one episode.
GAP_S = 10
LEAST_LOST_S = 0.25
_MOST_CULPRITS = 8
_SAME_MOMENT_S = 0.5


class GpuUse(NamedTuple):
    """The mean utilization of a pod's GPUs, in percent."""

    during: float
    before: float | None  # in the minute before


@dataclass
class Episode:
    """A time in which a pod lost time to one main cause, or a slice of such a time."""

    pod: str
    tier: str
    cause: str
    start_s: float
    end_s: float
    lost_s: float = 0.0
    from_counters_s: float = 0.0  # the part whose culprits rest on counters of use
    culprits: dict[Culprit, float] = field(default_factory=dict)  # seconds
    gpu: GpuUse | None = None
    qos: str = ""  # empty where it was not recorded
    has_whole_cpus: bool = False  # it is Guaranteed, in a whole number of CPUs

    def extend(self, later: Episode) -> None:
        if self.gpu and later.gpu:
            part = (later.end_s - later.start_s) / max(later.end_s - self.start_s, 1e-9)
            during = self.gpu.during + (later.gpu.during - self.gpu.during) * min(1, part)
            self.gpu = self.gpu._replace(during=during)
        self.gpu = self.gpu or later.gpu
        self.end_s = max(self.end_s, later.end_s)
        self.lost_s += later.lost_s
        self.from_counters_s += later.from_counters_s
        for culprit, seconds in later.culprits.items():
            self.culprits[culprit] = self.culprits.get(culprit, 0) + seconds

    @property
    def main_culprits(self) -> list[tuple[Culprit, float]]:
        """The named culprits that took the most time, in that order.

        One can have several parts, each with its cause and detail. They follow one another, the
        largest first.
        """
        parts: dict[tuple[str, str], list[tuple[Culprit, float]]] = {}
        for culprit, seconds in sorted(self.culprits.items(), key=lambda part: -part[1]):
            if culprit.name:
                parts.setdefault(culprit.identity, []).append((culprit, seconds))
        ranked = sorted(parts.values(), key=lambda own: -sum(seconds for _, seconds in own))
        return [part for own in ranked[:_MOST_CULPRITS] for part in own]


def main_cause(culprits: Mapping[Culprit, float]) -> str:
    by_cause: dict[str, float] = {}
    for culprit, seconds in culprits.items():
        by_cause[culprit.cause] = by_cause.get(culprit.cause, 0) + seconds
    return max(by_cause, key=by_cause.__getitem__, default=UNKNOWN)


class Slicer:
    """Holds one pod's open slices, one for each cause."""

    def __init__(self) -> None:
        self._open: dict[str, Episode] = {}

    def add(self, loss: Episode) -> Episode:
        """Add one reading's loss, and return the slice that now holds it."""
        self._open = {
            cause: held
            for cause, held in self._open.items()
            if -_SAME_MOMENT_S <= loss.start_s - held.end_s <= GAP_S
            and loss.end_s - held.start_s <= SLICE_S
        }
        if held := self._open.get(loss.cause) or self._adjoining(loss):
            del self._open[held.cause]
            held.extend(loss)
            held.cause = loss.cause if held.cause == UNKNOWN else held.cause
        kept = held or loss
        self._open[kept.cause] = kept
        return kept

    def _adjoining(self, loss: Episode) -> Episode | None:
        """Return the slice that a loss continues, where one of them is a single unknown reading.

        The first and last reading of an episode often have too little to name a culprit by.
        """
        reading_s = loss.end_s - loss.start_s
        for held in self._open.values():
            if loss.start_s - held.end_s > _SAME_MOMENT_S:
                continue
            if held.cause == UNKNOWN and held.end_s - held.start_s < 1.5 * reading_s:
                return held
            if (
                loss.cause == UNKNOWN
                and loss.lost_s + held.culprits.get(NOBODY, 0) < held.lost_s / 2
            ):
                return held
        return None


def join(slices: Iterable[Episode]) -> Iterator[Episode]:
    """Join slices, given in the order of their starts. Episodes that lost little are left out."""
    growing: dict[tuple[str, str], Episode] = {}
    for later in slices:
        earlier = growing.get((later.pod, later.cause))
        if earlier and later.start_s - earlier.end_s <= GAP_S:
            earlier.extend(later)
            continue
        growing[later.pod, later.cause] = later
        if earlier and earlier.lost_s >= LEAST_LOST_S:
            yield earlier
    yield from (episode for episode in growing.values() if episode.lost_s >= LEAST_LOST_S)
