"""Finds the GPUs whose clock is far under their peers'. Most recordings give no other sign."""

import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from nodetune.model.gpu import SLOW_CLOCK
from nodetune.node.gpu.diagnosis.summary import FULL_GPU
from nodetune.traces.recording import GpuId, Recording

_AT_THE_CAP = 0.9  # of the power limit
_FEWEST_SAMPLES = 5


class SlowClock(NamedTuple):
    own_mhz: float
    peers_mhz: float


class _Clocks:
    """A GPU's figures while it is full. One with little work lowers its clock by itself."""

    def __init__(self, recording: Recording, gpu: GpuId, window_s: float | None) -> None:
        self.counts = Counter[float]()  # of samples, by clock
        self.power_limit_w = self.memory_mhz = 0.0
        self.samples_at_the_cap = 0
        for _, columns in recording.column_blocks(gpu, window_s):
            full = (columns["gpu_busy"] >= FULL_GPU) & (columns["clock_mhz"] > 0)
            clocks, counts = np.unique(columns["clock_mhz"][full].round(), return_counts=True)
            self.counts.update(dict(zip(clocks.tolist(), counts.tolist(), strict=True)))
            power, limit = columns["power_w"][full], columns["power_limit_w"][full]
            self.samples_at_the_cap += int((power >= _AT_THE_CAP * limit).sum())
            self.power_limit_w = np.fmax.reduce(limit, initial=self.power_limit_w)
            memory = columns["memory_clock_mhz"][full]
            if (known := memory[memory > 0]).size:
                self.memory_mhz = max(self.memory_mhz, statistics.mode(known.tolist()))

    def under(self, mhz: float) -> Counter[float]:
        return Counter({clock: count for clock, count in self.counts.items() if clock < mhz})

    def share_under(self, mhz: float) -> float:
        return self.under(mhz).total() / self.counts.total()


def slow_clocks(recording: Recording, window_s: float | None) -> dict[GpuId, SlowClock]:
    """Compare the GPUs of each model. Where none is named, a host and a memory clock stand in."""
    if "clock_mhz" not in recording.columns or len(recording.gpus) < 2:
        return {}
    groups: dict[object, dict[GpuId, _Clocks]] = defaultdict(dict)
    for gpu in recording.gpus.values():
        clocks = _Clocks(recording, gpu, window_s)
        if clocks.counts.total() >= _FEWEST_SAMPLES:
            groups[recording.models.get(gpu) or (gpu.host, clocks.memory_mhz)][gpu] = clocks
    return {gpu: slow for group in groups.values() for gpu, slow in _slow_among(group).items()}


def _slow_among(group: dict[GpuId, _Clocks]) -> dict[GpuId, SlowClock]:
    usual_mhz = statistics.median_high(_median(clocks.counts) for clocks in group.values())
    slow_mhz = SLOW_CLOCK * usual_mhz
    # A heavy phase of a job lowers every GPU's clock.
    usual_share = statistics.median_low(clocks.share_under(slow_mhz) for clocks in group.values())
    highest_limit_w = max(clocks.power_limit_w for clocks in group.values())
    found = {}
    for gpu, clocks in group.items():
        # At the cap that it was built for, a healthy GPU's clock depends on its work.
        is_capped = 2 * clocks.samples_at_the_cap > clocks.counts.total()
        if is_capped and clocks.power_limit_w == highest_limit_w:
            continue
        slow = clocks.under(slow_mhz)
        if slow.total() >= _FEWEST_SAMPLES and clocks.share_under(slow_mhz) > 2 * usual_share:
            found[gpu] = SlowClock(_median(slow), usual_mhz)
    return found


def _median(counts: Counter[float]) -> float:
    values = sorted(counts)
    totals = np.cumsum([counts[value] for value in values])
    return values[int(np.searchsorted(totals, totals[-1] / 2))]
