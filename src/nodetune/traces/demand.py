"""Reads what `cluster replay` simulates: GPUs' utilization, or requests."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nodetune.files.text_files import open_text
from nodetune.model.errors import InputError
from nodetune.traces import formats, times
from nodetune.traces.table import Array, Table, Text, column_name, headers

_LONGEST_S = 31 * 86400


class Demand(NamedTuple):
    steps: list[float]  # each one's mean utilization in percent, or its number of requests
    of_requests: bool = False
    left_out: tuple[str, ...] = ()  # notes on the recording's damage


def read(path: Path, step_s: int) -> Demand:
    """Read a recording or a list of requests. Samples with no times are taken as a second apart."""
    with open_text(path) as stream:
        text = Text(path, stream)
        if not (recording := formats.recognize(text)):
            return Demand(_requests(text, step_s), of_requests=True)
    with contextlib.closing(recording):
        gpus = recording.gpus.values()

        def known() -> Iterator[tuple[Array, Array]]:
            for at_s, figures in (block for gpu in gpus for block in recording.blocks(gpu)):
                yield at_s[figures.gpu_busy >= 0], figures.gpu_busy[figures.gpu_busy >= 0]

        sums, counts = _steps(path, known, step_s)
    # A step without a sample is like the one before.
    latest = np.maximum.accumulate(np.arange(len(counts)) * (counts > 0))
    return Demand((sums[latest] / counts[latest]).tolist(), left_out=(*recording.damage.notes,))


def _requests(text: Text, step_s: int) -> list[float]:
    named = (h for h in headers(text) if {"time_s", "timestamp"} & {*map(column_name, h.titles)})
    if not (header := next(named, None)):
        raise InputError(
            f"{text.path} has no column time_s or timestamp",
            hint="give a recording of GPUs, or the times of requests",
        )
    table = Table(text.path, header, text.blocks(header.line))
    names = table.names
    if others := [name for name in names if "util" in name or "gpu" in name]:
        raise InputError(
            f"{text.path} has a column {others[0]}", hint="name its utilization gpu_busy"
        )
    clock = times.Times(table, names.index("time_s" if "time_s" in names else "timestamp"))
    arrivals = []
    for batch in table:
        counts = np.ones(len(batch), np.float32)
        if "requests" in names:
            counts = np.nan_to_num(batch.numbers(at := names.index("requests")))
            if (wrong := (counts < 0) | (counts > 1e12)).any():
                raise batch.error(at, wrong, "outside 0 to 1e+12")
        arrivals.append((clock.read(batch), counts))
    sums, _ = _steps(text.path, lambda: arrivals, step_s)
    if not sums.any():
        raise InputError(f"{text.path} has no requests")
    return list(sums.tolist())


def _steps(
    path: Path, points: Callable[[], Iterable[tuple[Array, Array]]], step_s: int
) -> tuple[Array, Array]:
    """Return the sum and the number of the values in each step. `points` is read twice."""
    ends = [end for at_s, _ in points() if len(at_s) for end in (at_s.min(), at_s.max())]
    if not ends or not step_s <= max(ends) - min(ends) <= _LONGEST_S:
        raise InputError(f"the known rows of {path} must span from {step_s} s to 31 days")
    start = min(ends)

    def step_of(at_s: Array) -> Array:
        # To the millisecond, since a spreadsheet's dates can fall just short of a whole second.
        return np.asarray(np.round(at_s - start, 3) // step_s, int)

    sums, counts = np.zeros((2, step_of(np.array(ends)).max() + 1))
    for at_s, values in points():
        steps = step_of(at_s)
        np.add.at(sums, steps, values)
        np.add.at(counts, steps, 1)
    return sums, counts
