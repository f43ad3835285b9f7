"""Reduces a GPU's samples to totals and episodes, whose size does not grow with their number."""

from __future__ import annotations

import heapq
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from nodetune.model.gpu import Sample

# In percent. Protocol overhead and refresh keep a link and DRAM well short of 100.
IDLE_PEAK, STARVED_WAIT = 10, 20
FULL_GPU, VERY_FULL_GPU, FULL_THREAD, FULL_LINK, FULL_DRAM, MOSTLY = 75, 90, 80, 70, 70, 50
_NO_TRAFFIC, _SOME_VIDEO = 2, 2
# Shares of the power limit. A kernel that only polls draws little more than an idle GPU.
_POLLING_POWER, _WORKING_POWER = 0.25, 0.4
SHORTEST_EPISODE_S, LONGEST_STEP = 5, 3
_MOST_EPISODES = 20


class Figures(NamedTuple):
    """The columns that are judged: floats for one sample, or arrays for many. NaN is unknown."""

    gpu_busy: Any
    dram_busy: Any
    pcie_busy: Any
    cpu_busy: Any
    cpu_wait: Any
    clock_limited: Any
    cpu_throttled: Any
    cpu_cores: Any
    gpu_peak: Any
    memory_busy: Any
    encoder_busy: Any
    decoder_busy: Any
    power_w: Any
    power_limit_w: Any
    pcie_tx_mib_s: Any
    pcie_rx_mib_s: Any
    lost: Any


class State(NamedTuple):
    """What holds for a sample: a bool each, or an array of them."""

    known: Any
    active: Any  # the GPU itself has work
    working: Any  # it has, or its link or its pod's CPUs have
    full: Any
    very_full: Any
    hung: Any
    starved: Any
    limited: Any
    lost: Any


def state_of(f: Figures) -> State:
    """Classify samples. It uses only operators that mean the same for floats and for arrays."""
    video = (f.encoder_busy >= _SOME_VIDEO) | (f.decoder_busy >= _SOME_VIDEO)
    active = (f.gpu_busy > IDLE_PEAK) | video
    starved, very_full = f.cpu_wait >= STARVED_WAIT, f.gpu_busy >= VERY_FULL_GPU
    seems_still = (
        (f.dram_busy < _NO_TRAFFIC)
        | (f.memory_busy < _NO_TRAFFIC)
        | (f.power_w < _POLLING_POWER * f.power_limit_w)
    )
    progresses = (
        (f.dram_busy >= _NO_TRAFFIC)
        | (f.memory_busy >= _NO_TRAFFIC)
        | (f.pcie_busy >= _NO_TRAFFIC)
        | (f.power_w >= _WORKING_POWER * f.power_limit_w)
        | video
    )
    return State(
        known=f.gpu_busy >= 0,
        active=active,
        working=active | starved | (f.pcie_busy >= FULL_LINK) | (f.cpu_busy >= FULL_THREAD),
        full=f.gpu_busy >= FULL_GPU,
        very_full=very_full,
        hung=very_full & seems_still & (progresses ^ True),
        starved=starved,
        limited=active & (f.clock_limited >= MOSTLY),
        lost=f.lost > 0,
    )


NO_READINGS, CPU_WAIT, HANG, CLOCKS, LULL = "no-readings", "cpu-wait", "hang", "clocks", "lull"
# Whether a sample belongs to each kind of episode.
EPISODES: dict[str, Callable[[State], Any]] = {
    NO_READINGS: lambda state: state.known ^ True,
    CPU_WAIT: lambda state: state.starved,
    HANG: lambda state: state.hung,
    CLOCKS: lambda state: state.limited,
    LULL: lambda state: state.known & ((state.active | state.starved) ^ True),
}


class GpuEpisode(NamedTuple):
    start_s: float
    end_s: float
    cpu_wait: float = math.nan  # its mean

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s


class Totals(NamedTuple):
    """Of some samples: their number, and each figure's sum and number of known values."""

    samples: int
    sums: Sequence[float]
    counts: Sequence[int]

    @classmethod
    def of(cls, parts: Iterable[Totals]) -> Totals:
        zeros = [0] * len(Figures._fields)
        samples, sums, counts = zip(cls(0, zeros, zeros), *parts)
        return cls(sum(samples), [*map(sum, zip(*sums))], [*map(sum, zip(*counts))])

    @property
    def means(self) -> Figures:
        pairs = zip(self.sums, self.counts)
        return Figures._make(total / count if count else math.nan for total, count in pairs)


class Summary:
    def __init__(self, start_s: float = 0, step_s: float = 1) -> None:
        self.start_s = self.last_s = start_s
        self.step_s = step_s  # the usual time between samples
        self.last_known_s: float | None = None
        self.peak = 0.0
        self.missed = 0.0  # samples that are due in the holes between rows
        self.episodes: dict[str, list[GpuEpisode]] = {kind: [] for kind in EPISODES}  # the longest
        self.episode_counts = dict.fromkeys(EPISODES, 0)
        self._totals: dict[State, Totals] = {}

    def add(self, state: State, totals: Totals) -> None:
        before = self._totals.get(state)
        self._totals[state] = Totals.of([before, totals]) if before else totals

    def add_run(self, kind: str, first_s: float, last_s: float, cpu_wait: float) -> None:
        """Add consecutive samples of one kind, which are an episode if they last long enough."""
        episode = GpuEpisode(first_s, last_s + self.step_s, cpu_wait)
        if episode.seconds >= SHORTEST_EPISODE_S:
            self.episode_counts[kind] += 1
            kept = [*self.episodes[kind], episode]
            self.episodes[kind] = heapq.nlargest(_MOST_EPISODES, kept, attrgetter("seconds"))

    def add_hole(self, before_s: float, after_s: float) -> None:
        """Add a step between two rows that is too long."""
        self.missed += (after_s - before_s) / self.step_s - 1
        self.add_run(NO_READINGS, before_s + self.step_s, after_s - self.step_s, math.nan)

    def where(self, wanted: Callable[[State], bool]) -> Totals:
        return Totals.of(totals for state, totals in self._totals.items() if wanted(state))


_figures_of = attrgetter(*Figures._fields)


def usual_step(steps: Sequence[float]) -> float:
    """Return the upper quartile, since two recorders of one GPU make half of the steps short."""
    return sorted(steps)[3 * (len(steps) - 1) // 4] if steps else 1


def summarize(samples: Sequence[Sample]) -> Summary:
    """Summarize samples that are in order of time. `traces.summary` does the same with arrays."""
    if not samples:
        return Summary()
    times = [sample.time_s for sample in samples]
    steps = [later - earlier for earlier, later in zip(times, times[1:]) if later > earlier]
    summary = Summary(times[0], usual_step(steps))
    rows = [Figures._make([math.nan if v is None else v for v in _figures_of(s)]) for s in samples]
    states = [state_of(row) for row in rows]
    groups: dict[State, list[Figures]] = {}
    for state, row in zip(states, rows):
        groups.setdefault(state, []).append(row)
    for state, group in groups.items():
        known = [[value for value in column if value >= 0] for column in zip(*group)]
        summary.add(state, Totals(len(group), [*map(sum, known)], [*map(len, known)]))
    summary.last_s = times[-1]
    summary.last_known_s = max((t for t, state in zip(times, states) if state.known), default=None)
    summary.peak = max(v for row in rows for v in (0, row.gpu_busy, row.gpu_peak) if v >= 0)
    stretches = [0]  # each sample's, between holes
    for earlier, later in zip(times, times[1:]):
        if hole := later - earlier > LONGEST_STEP * summary.step_s:
            summary.add_hole(earlier, later)
        stretches.append(stretches[-1] + hole)
    for kind, holds in EPISODES.items():
        keys = list(zip(map(holds, states), stretches))
        for (within, _), positions in groupby(range(len(keys)), keys.__getitem__):
            if within:
                run = list(positions)
                wait = statistics.fmean(rows[at].cpu_wait for at in run)
                summary.add_run(kind, times[run[0]], times[run[-1]], wait)
    return summary
