"""Diagnoses what limits a GPU, from a window of samples.

An unknown figure is NaN here, so every comparison with it is false.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from math import isnan
from typing import NamedTuple

from nodetune.model.gpu import Sample
from nodetune.node.gpu.diagnosis import advice, episodes
from nodetune.node.gpu.diagnosis.episodes import Clock, GpuEpisodeJson
from nodetune.node.gpu.diagnosis.summary import (
    CLOCKS,
    CPU_WAIT,
    FULL_DRAM,
    FULL_GPU,
    FULL_LINK,
    FULL_THREAD,
    HANG,
    LONGEST_STEP,
    MOSTLY,
    VERY_FULL_GPU,
    Figures,
    Summary,
    summarize,
)
from nodetune.node.gpu.diagnosis.summary import IDLE_PEAK as IDLE_PEAK
from nodetune.node.gpu.diagnosis.summary import STARVED_WAIT as STARVED_WAIT

IDLE, UNKNOWN = "idle", "unknown"
CPU_STARVED, CPU_BOUND, PCIE_BOUND = "cpu-starved", "cpu-bound", "pcie-bound"
MEMORY_BOUND, COMPUTE_BOUND, CLOCK_LIMITED = "memory-bound", "compute-bound", "clock-limited"
VERDICTS = (
    *(IDLE, CPU_STARVED, CPU_BOUND, PCIE_BOUND),
    *(MEMORY_BOUND, COMPUTE_BOUND, CLOCK_LIMITED, UNKNOWN),
)
GPU_IS_NOT_THE_LIMIT = (CPU_STARVED, CPU_BOUND, PCIE_BOUND)

_IDLE_MEAN, _SPINNING_THREAD, _SILENT_LINK = 5, 90, 0.5  # in percent
_ONE_THREAD_CORES = 1.5
_FEWEST_SAMPLES = 5
_LEAST_COVERAGE, _LEAST_COVERAGE_FOR_IDLE, _MOST_WORK_WHEN_IDLE = 0.5, 0.9, 0.2
_LONGEST_PAUSE_S, _LONGEST_SILENCE_S, _LONGEST_READING_S = 300, 10, 2
_EPOCH_S = (1e9, 1e10)
_REMEDIES = {HANG: advice.HUNG, CPU_WAIT: advice.WAITED, CLOCKS: advice.SLOWED}
_PHRASES = {
    "gpu_busy": "GPU busy",
    "dram_busy": "DRAM",
    "pcie_busy": "PCIe",
    "cpu_busy": "busiest thread",
    "cpu_wait": "CPU wait",
    "clock_limited": "clocks limited",
}
# These are named only where they are known.
_EXTRAS = {
    "memory_busy": "memory utilization {:.0f}%",
    "encoder_busy": "encoder {:.0f}%",
    "decoder_busy": "decoder {:.0f}%",
    "pcie_rx_mib_s": "PCIe in {:.0f} MiB/s",
    "pcie_tx_mib_s": "PCIe out {:.0f} MiB/s",
    "power_w": "power {:.0f} W",
    "power_limit_w": "power limit {:.0f} W",
}


class Diagnosis(NamedTuple):
    verdict: str
    evidence: str
    advice: str
    mean_busy_percent: float | None = None
    episodes: Sequence[GpuEpisodeJson] = ()


def diagnose(samples: Sequence[Sample]) -> Diagnosis:
    return judge(summarize(samples))


def judge(summary: Summary, clock: Clock | None = None, end_s: float | None = None) -> Diagnosis:
    """Diagnose a GPU. `end_s` is the end of the recording, if that can outlast the GPU's rows."""
    dated = _EPOCH_S[0] < summary.start_s < _EPOCH_S[1]
    clock = clock or (episodes.UTC if dated else episodes.SECONDS)
    verdict, evidence, next_step, *_ = _overall(summary, clock)
    known = summary.where(lambda state: state.known)
    mostly_active = summary.where(lambda state: state.active).samples > known.samples / 2
    found = episodes.notable(summary, lulls=mostly_active)
    for kind, longest in found.items():
        evidence += " " + episodes.sentence(kind, longest, summary.episode_counts[kind], clock)
    remedies = [_REMEDIES[kind] for kind in found if kind in _REMEDIES]
    if (
        verdict in (COMPUTE_BOUND, MEMORY_BOUND, UNKNOWN)
        and remedies
        and remedies[0] not in next_step
    ):
        next_step = f"{' '.join(remedies)} For the rest of the time: {next_step}"
    elif next_step == advice.COMPUTE_BOUND and not found:
        next_step = f"{advice.WELL_FED} {next_step}"
    if fault := _fault(summary, clock, end_s or summary.last_s):
        before = f"Until then it was {verdict}. " if verdict != UNKNOWN else ""
        verdict, evidence, next_step = UNKNOWN, f"{fault} {before}{evidence}", advice.STOPPED
    busy = round(known.means.gpu_busy, 2) if known.samples else None
    return Diagnosis(verdict, evidence, next_step, busy, episodes.as_json(found, clock))


def mean(samples: Iterable[Sample], column: str) -> float | None:
    values = [value for sample in samples if (value := getattr(sample, column)) is not None]
    return statistics.fmean(values) if values else None


def _fault(summary: Summary, clock: Clock, end_s: float) -> str | None:
    """Say so if the GPU's readings stopped before the end."""
    lost = summary.where(lambda state: state.lost).samples
    why = "the driver reports it as lost, or in need of a reset"
    if summary.last_known_s is None:
        return f"It gives no readings: {why}." if lost else None
    silence = end_s - summary.last_known_s
    if silence < max(_LONGEST_SILENCE_S, LONGEST_STEP * summary.step_s) and not (lost and silence):
        return None
    stopped = f"Its readings stopped after {clock.at(summary.last_known_s)}"
    return f"{stopped}, {clock.span(silence)} before the end{f': {why}' if lost else ''}."


def _overall(summary: Summary, clock: Clock) -> Diagnosis:
    every, known = summary.where(lambda state: True), summary.where(lambda state: state.known)
    coverage = known.samples / ((every.samples + summary.missed) or 1)
    if known.samples < _FEWEST_SAMPLES or coverage < _LEAST_COVERAGE:
        evidence = (
            f"Utilization is known in {known.samples} of {every.samples} samples, "
            f"which cover {coverage:.0%} of the window. {_figures(every.means)}."
        )
        return Diagnosis(UNKNOWN, evidence, advice.TOO_FEW if known.samples else advice.NONE_KNOWN)
    length = every.samples if clock is episodes.UNTIMED else summary.last_s - summary.start_s
    window = (
        f"Over {clock.span(length)} it was {known.means.gpu_busy:.0f}% busy, "
        f"{summary.peak:.0f}% at peak."
    )
    # Quiet samples say nothing about what limits the work, and would lower every mean.
    working = summary.where(lambda state: state.known and state.working)
    quiet = (
        summary.peak <= IDLE_PEAK
        and known.means.gpu_busy < _IDLE_MEAN
        and not summary.where(lambda state: state.active).samples
    )
    whole = f"{window} {_figures(known.means)}."
    spins = length >= _LONGEST_PAUSE_S and not summary.peak and _only_spins(known.means)
    if quiet and (spins or working.samples < _MOST_WORK_WHEN_IDLE * known.samples):
        if coverage < _LEAST_COVERAGE_FOR_IDLE:
            return Diagnosis(UNKNOWN, whole, advice.UNSEEN.format(coverage))
        doubts = {
            advice.IDLE_AND_SPINNING: spins,
            advice.IDLE_BRIEFLY: length < _LONGEST_PAUSE_S,
            advice.IDLE_IN_GLIMPSES: summary.step_s > _LONGEST_READING_S,
        }
        return Diagnosis(IDLE, whole, " ".join([advice.IDLE, *filter(doubts.get, doubts)]))
    if working.samples < _FEWEST_SAMPLES:
        return Diagnosis(UNKNOWN, whole, advice.LITTLE_WORK)
    # If the pod waits for CPU, the GPU must be busier to count as full.
    waits = working.means.cpu_wait >= STARVED_WAIT
    is_full = working.means.gpu_busy >= (VERY_FULL_GPU if waits else FULL_GPU)
    judged = summary.where(
        lambda s: s.known and s.working and (s.very_full if waits else s.full) == is_full
    )
    if not is_full:
        verdict, next_step = _when_waiting(judged.means, unused=quiet)
    elif summary.where(lambda state: state.hung).samples >= judged.samples / 2:
        verdict, next_step = UNKNOWN, advice.HUNG
    else:
        verdict, next_step = _when_full(judged.means)
    state = "was full" if is_full else "had work, and room for more"
    part = f"{judged.samples / known.samples:.0%} of the time"
    evidence = f"{window} In the {part} that it {state}: {_figures(judged.means)}."
    return Diagnosis(verdict, evidence, next_step)


def _only_spins(means: Figures) -> bool:
    """Return whether one thread never rests, and yet sends nothing to the GPU."""
    return bool(
        means.cpu_busy >= _SPINNING_THREAD
        and means.pcie_busy < _SILENT_LINK
        and means.cpu_wait < STARVED_WAIT
        and not means.cpu_cores > _ONE_THREAD_CORES
    )


def _when_full(means: Figures) -> tuple[str, str]:
    """Diagnose a full GPU. A busy thread is no sign here: it spins while it waits for the GPU."""
    if means.clock_limited >= MOSTLY:
        return CLOCK_LIMITED, advice.CLOCK_LIMITED
    if means.dram_busy >= FULL_DRAM:
        return MEMORY_BOUND, advice.MEMORY_BOUND
    if means.pcie_busy >= FULL_LINK:
        return PCIE_BOUND, advice.PCIE_BOUND
    if means.cpu_wait >= STARVED_WAIT:
        return UNKNOWN, f"{advice.FULL_BUT_WAITING.format(means.cpu_wait)} {_for_wait(means)}"
    if not isnan(means.dram_busy):
        return COMPUTE_BOUND, advice.COMPUTE_BOUND
    if isnan(means.memory_busy):
        return UNKNOWN, f"{advice.GPU_IS_THE_LIMIT} {advice.NO_MEMORY_FIGURES}"
    verdict, remedy = COMPUTE_BOUND, advice.COMPUTE_BOUND
    if means.memory_busy >= FULL_DRAM:
        verdict, remedy = MEMORY_BOUND, advice.MEMORY_BOUND
    return verdict, f"{advice.GPU_IS_THE_LIMIT} {remedy} {advice.BY_MEMORY_UTILIZATION}"


def _when_waiting(means: Figures, *, unused: bool) -> tuple[str, str]:
    # The link comes first, since a thread also spins while it waits for a copy.
    if means.pcie_busy >= FULL_LINK:
        return PCIE_BOUND, advice.PCIE_BOUND
    if means.encoder_busy >= VERY_FULL_GPU or means.decoder_busy >= VERY_FULL_GPU:
        return COMPUTE_BOUND, advice.VIDEO_BOUND
    if means.cpu_wait >= STARVED_WAIT:
        return CPU_STARVED, _for_wait(means)
    if means.cpu_busy >= FULL_THREAD:
        return CPU_BOUND, advice.SPINS_OR_PREPARES if unused else advice.CPU_BOUND
    missing = [
        _PHRASES[c] for c in ("pcie_busy", "cpu_busy", "cpu_wait") if isnan(getattr(means, c))
    ]
    cause = advice.UNMEASURED.format(", ".join(missing)) if missing else advice.NOTHING_FULL
    if means.encoder_busy > means.gpu_busy or means.decoder_busy > means.gpu_busy:
        return UNKNOWN, f"{advice.VIDEO} {cause}"
    return UNKNOWN, cause


def _for_wait(means: Figures) -> str:
    return advice.THROTTLED if means.cpu_throttled >= means.cpu_wait / 2 else advice.STARVED


def _figures(means: Figures) -> str:
    values = means._asdict()
    usual = [
        f"{phrase} {'unknown' if isnan(values[column]) else f'{values[column]:.0f}%'}"
        for column, phrase in _PHRASES.items()
    ]
    extras = [text.format(values[c]) for c, text in _EXTRAS.items() if not isnan(values[c])]
    return ", ".join(usual + extras)
