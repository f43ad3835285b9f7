"""Holds the samples of a recording in a temporary file, and gives each GPU's back in order."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nodetune.model.errors import InputError, NodetuneError
from nodetune.model.gpu import Sample
from nodetune.node.gpu.diagnosis import episodes
from nodetune.node.gpu.diagnosis.summary import Figures
from nodetune.traces import fields
from nodetune.traces.damage import Damage
from nodetune.traces.table import Array

UNNAMED = "unnamed"
MOST_GPUS = 20_000
BLOCK_ROWS, _MARK_EVERY, _IN_MEMORY = 1 << 16, 256, 8 << 20


class GpuId(NamedTuple):
    host: str
    name: str


class _Chunk(NamedTuple):
    offset: int
    rows: int
    columns: tuple[str, ...]
    marks: Array  # every so many of its times, which are sorted
    last_s: float


class Recording:
    """Rows of one GPU and time are all kept. Subclasses treat them otherwise."""

    def __init__(self, source: object, kind: str, clock: episodes.Clock | None = None) -> None:
        self.source, self.kind, self.clock = source, kind, clock
        self.notes: list[str] = []  # what was assumed in reading it
        self.until_s: float | None = None  # the end that was asked for
        self.damage = Damage()
        self.models: dict[GpuId, str] = {}
        self.peers_mhz: dict[GpuId, float] = {}  # of the GPUs whose clock is far under that
        self._left_early: set[GpuId] = set()
        self._counted: set[GpuId] = set()
        self._chunks: dict[GpuId, list[_Chunk]] = defaultdict(list)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._size = 0

    def close(self) -> None:
        self._file.close()

    def count(self, gpu: GpuId) -> None:
        """Refuse a GPU that is one too many. Counting ahead of `add` makes that refusal quick."""
        self._counted.add(gpu)
        if len(self._counted) > MOST_GPUS:
            raise InputError(f"{self.source} has over {MOST_GPUS} GPUs", hint="split it")

    def add(self, gpu: GpuId, times: Array, columns: Mapping[str, Array]) -> None:
        """Keep samples, but for those whose time is NaN."""
        order = np.argsort(times, kind="stable")[: np.count_nonzero(~np.isnan(times))]
        if not len(order):
            return
        self.count(gpu)
        times = times[order].astype(np.float64)
        values = np.array([column[order] for column in columns.values()], np.float32)
        marks = times[::_MARK_EVERY].copy()
        self._chunks[gpu].append(_Chunk(self._size, len(times), (*columns,), marks, times[-1]))
        try:
            self._size += self._file.write(times.tobytes() + values.tobytes())
        except OSError as error:
            cause = f"cannot keep the samples in {tempfile.gettempdir()}: {error.strerror}"
            raise NodetuneError(cause, hint="make room there, or set TMPDIR") from None

    @property
    def gpus(self) -> dict[str, GpuId]:
        """Return the GPUs by name, which has the host only where there are several."""
        several = len({gpu.host for gpu in self._chunks} - {""}) > 1
        return {"/".join(gpu) if several and gpu.host else gpu.name: gpu for gpu in self._chunks}

    @property
    def columns(self) -> set[str]:
        return {name for chunks in self._chunks.values() for c in chunks for name in c.columns}

    @property
    def start_s(self) -> float:
        return float(min(chunk.marks[0] for chunks in self._chunks.values() for chunk in chunks))

    def ends(self) -> dict[GpuId, float]:
        """Return the time until which each GPU should have rows, where that is known."""
        due = self._left_early if self.clock is episodes.UNTIMED else self._chunks
        return dict.fromkeys(due, self.until_s or max(map(self.last_s, self._chunks)))

    def find_gpus_that_left(self, spans: Mapping[GpuId, tuple[int, int]], margin: int) -> None:
        """With no times, a GPU has left if another's rows go on from among its own.

        `spans` has the positions of each GPU's first and last rows in the file.
        """
        first, last = max(spans.values(), key=lambda span: span[1] - span[0], default=(0, 0))
        ended = {gpu for gpu, (_, end) in spans.items() if first < end < last - margin}
        self._left_early = ended & self._chunks.keys()

    @property
    def is_single_reading(self) -> bool:
        return all(
            len({t for c in chunks for t in (c.marks[0], c.last_s)}) == 1
            for chunks in self._chunks.values()
        )

    def last_s(self, gpu: GpuId) -> float:
        return float(max(chunk.last_s for chunk in self._chunks[gpu]))

    def blocks(self, gpu: GpuId, window_s: float | None = None) -> Iterator[tuple[Array, Figures]]:
        """Yield a GPU's times and figures in order, for its last `window_s` or in all."""
        for times, columns in self.column_blocks(gpu, window_s):
            yield times, fields.figures(columns, self.peers_mhz.get(gpu))

    def column_blocks(
        self, gpu: GpuId, window_s: float | None
    ) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Yield the same blocks, with the columns as they were recorded."""
        chunks = self._chunks[gpu]
        since = self.last_s(gpu) - window_s if window_s else -math.inf
        marks = np.sort(np.concatenate([chunk.marks for chunk in chunks]))
        stride = BLOCK_ROWS // _MARK_EVERY
        edges = np.unique(marks[stride::stride])
        for start, end in pairwise([since, *edges[edges > since], math.inf]):
            parts = [
                self._read(c, start, end) for c in chunks if c.last_s >= start and c.marks[0] < end
            ]
            if sum(len(times) for times, _ in parts):
                times, columns = self._combine(gpu, *_sorted(parts))
                yield times, fields.completed(columns, len(times))

    def samples(self, gpu: GpuId, window_s: float | None = None) -> Iterator[Sample]:
        for times, figures in self.blocks(gpu, window_s):
            # By way of text, so that a float32 is written with the digits that it was read with.
            known = {c: v for c, v in figures._asdict().items() if not np.isnan(v).all()}
            columns = [values.astype(str).astype(float).tolist() for values in known.values()]
            for time_s, *row in zip(times.tolist(), *columns, strict=True):
                yield Sample(time_s, **{c: v for c, v in zip(known, row, strict=True) if v >= 0})

    def _combine(
        self, gpu: GpuId, times: Array, columns: dict[str, Array]
    ) -> tuple[Array, dict[str, Array]]:
        return times, columns

    def _read(self, chunk: _Chunk, start: float, end: float) -> tuple[Array, dict[str, Array]]:
        before, after = np.searchsorted(chunk.marks, [start, end]).tolist()
        first, last = max(0, before - 1) * _MARK_EVERY, min(after * _MARK_EVERY, chunk.rows)

        def read(offset: int, kind: type[np.floating[Any]]) -> Array:
            self._file.seek(offset + first * kind().itemsize)
            return np.frombuffer(self._file.read((last - first) * kind().itemsize), kind)

        times = read(chunk.offset, np.float64)
        part = slice(*np.searchsorted(times, [start, end]))
        columns = {
            name: read(chunk.offset + (8 + 4 * at) * chunk.rows, np.float32)[part]
            for at, name in enumerate(chunk.columns)
        }
        return times[part], columns


class Trace(Recording):
    """Our own format, in which a GPU has one row for each time. Its hosts are sampled apart."""

    is_single_reading = False

    def ends(self) -> dict[GpuId, float]:
        return {}

    def _combine(
        self, gpu: GpuId, times: Array, columns: dict[str, Array]
    ) -> tuple[Array, dict[str, Array]]:
        again = np.flatnonzero(np.diff(times) == 0)
        for values in columns.values():
            differ = np.nan_to_num(values[again], nan=-1) != np.nan_to_num(
                values[again + 1], nan=-1
            )
            if differ.any():
                raise InputError(
                    f"{self.source}: GPU {gpu.name} has two different samples at "
                    f"{times[again][differ][0]:.15g}",
                    hint="a spreadsheet may have rounded time_s",
                )
        return np.delete(times, again), {c: np.delete(v, again) for c, v in columns.items()}


class Series(Recording):
    """A series for each figure. A GPU has one for each of its pods, of which the highest counts."""

    def _combine(
        self, gpu: GpuId, times: Array, columns: dict[str, Array]
    ) -> tuple[Array, dict[str, Array]]:
        # Separate queries give other figures other times, so each goes to the nearest utilization.
        best = next((columns[c] for c in fields.UTILIZATION if c in columns), times)
        kept = np.unique(times[best >= 0])
        kept = kept if len(kept) else np.unique(times)
        nearest = np.searchsorted((kept[1:] + kept[:-1]) / 2, times)
        starts = np.flatnonzero(np.diff(nearest, prepend=-1))
        return kept, {name: np.fmax.reduceat(values, starts) for name, values in columns.items()}


def _sorted(parts: list[tuple[Array, dict[str, Array]]]) -> tuple[Array, dict[str, Array]]:
    times = np.concatenate([times for times, _ in parts])
    order = np.argsort(times, kind="stable")
    return times[order], {
        name: np.concatenate(
            [part.get(name, np.full(len(at), math.nan, np.float32)) for at, part in parts]
        )[order]
        for name in {name for _, part in parts for name in part}
    }
