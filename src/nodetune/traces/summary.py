"""Summarizes a long recording in blocks of arrays, as `diagnosis.summary` does its samples."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nodetune.node.gpu.diagnosis.summary import (
    EPISODES,
    LONGEST_STEP,
    SHORTEST_EPISODE_S,
    Figures,
    State,
    Summary,
    Totals,
    state_of,
    usual_step,
)
from nodetune.traces.table import Array


class _Run(NamedTuple):
    first_s: float
    last_s: float
    samples: int
    cpu_wait: float  # their sum


def summarize(blocks: Iterable[tuple[Array, Figures]]) -> Summary:
    summary: Summary | None = None
    unended: dict[str, _Run] = {}
    for times, figures in blocks:
        steps = np.diff(times, prepend=summary.last_s if summary else times[0])
        summary = summary or Summary(times[0], usual_step(steps[steps > 0].tolist()))
        state = state_of(figures)
        _add_totals(summary, state, figures)
        holes = steps > LONGEST_STEP * summary.step_s
        for time_s, step in zip(times[holes].tolist(), steps[holes].tolist(), strict=True):
            summary.add_hole(time_s - step, time_s)
        for kind, holds in EPISODES.items():
            within = holds(state)
            runs = _runs(within, holes, times, figures.cpu_wait, summary.step_s)
            if before := unended.pop(kind, None):
                if within[0] and not holes[0]:
                    _, last_s, samples, wait = runs.pop(0)
                    before = _Run(before[0], last_s, before[2] + samples, before[3] + wait)
                runs.insert(0, before)
            if within[-1]:
                unended[kind] = runs.pop()
            for run in runs:
                summary.add_run(kind, run.first_s, run.last_s, run.cpu_wait / run.samples)
        summary.last_s = float(times[-1])
        if state.known.any():
            summary.last_known_s = float(times[state.known][-1])
        peaks = np.fmax(figures.gpu_busy, figures.gpu_peak)
        summary.peak = float(np.fmax.reduce(peaks, initial=summary.peak))
    summary = summary or Summary()
    for kind, run in unended.items():
        summary.add_run(kind, run.first_s, run.last_s, run.cpu_wait / run.samples)
    return summary


def _add_totals(summary: Summary, state: State, figures: Figures) -> None:
    codes = np.dot(1 << np.arange(len(state)), state)
    samples = np.bincount(codes)
    sums, counts = np.zeros((2, len(figures), len(samples)))
    for at, values in enumerate(figures):
        if (known := values >= 0).any():
            sums[at] = np.bincount(codes[known], values[known], len(samples))
            counts[at] = np.bincount(codes[known], minlength=len(samples))
    for code in np.flatnonzero(samples).tolist():
        totals = Totals(int(samples[code]), sums[:, code].tolist(), counts[:, code].tolist())
        summary.add(State._make(bool(code >> bit & 1) for bit in range(len(state))), totals)


def _runs(within: Array, holes: Array, times: Array, wait: Array, step_s: float) -> list[_Run]:
    """Return the runs of `within` that are long enough, or that another block may lengthen."""
    firsts = np.flatnonzero(np.diff(within.astype(float), prepend=math.inf).astype(bool) | holes)
    lasts = np.append(firsts[1:], len(times)) - 1
    wanted = times[lasts] + step_s - times[firsts] >= SHORTEST_EPISODE_S
    wanted[[0, -1]] = True
    columns = (
        times[firsts],
        times[lasts],
        lasts - firsts + 1,
        np.add.reduceat(wait, firsts, 0, float),
    )
    kept = (column[wanted & within[firsts]].tolist() for column in columns)
    return [_Run(*run) for run in zip(*kept, strict=True)]
