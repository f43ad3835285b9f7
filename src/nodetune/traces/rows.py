"""Reads tables with a row for each GPU and moment: our traces, and nvidia-smi's queries."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from nodetune.model.errors import InputError
from nodetune.model.gpu import CLOCK_REASONS
from nodetune.node.gpu.diagnosis import episodes
from nodetune.traces import cells, fields, times
from nodetune.traces.fields import Field
from nodetune.traces.own_format import name_in
from nodetune.traces.recording import UNNAMED, GpuId, Recording, Trace
from nodetune.traces.table import LOST_TEXT, Array, Batch, Header, Table, Text, column_name, headers

# The best first.
_GPU_NAMES = (
    *("gpu", "index", "gpu_index", "gpu_id", "gpu_idx", "idx", "entity"),
    *("uuid", "gpu_uuid", "pci_bus_id", "gpu_bus_id", "device", "id", "serial", "gpu_serial"),
)
_HOST_NAMES = ("hostname", "host", "node", "instance")
_MODEL_NAMES = ("name", "gpu_name", "modelname", "dvnam")
_STRICT = fields.COLUMNS[:7]  # a user's own column may have the name of a later one
_LOST = r"(?is).*(is lost|requires reset)"
MOST_IN_A_ROUND, _FEW_ROUNDS = 16, 5
SMI = "nvidia-smi's CSV"


def read_with_header(text: Text) -> Recording | None:
    # A title above the header may mention utilization too.
    header = max(headers(text), key=_known_titles)
    if not _known_titles(header):
        return None
    names = [*map(column_name, header.titles)]
    if {"time_s", "gpu_busy"} <= {*names}:
        return read(Trace(text.path, "a trace"), text.path, header, text.blocks(header.line))
    if names[0] == "time" and len({*names[1:]}) == 1 < len(names[1:]):
        return None  # Grafana's columns, one for each GPU, all under the metric's name
    return read(Recording(text.path, SMI), text.path, header, text.blocks(header.line))


def _known_titles(header: Header) -> int:
    """Count the titles of figures, GPUs and times, or return 0 if this is not such a header."""
    found, names = _fields(header), [*map(column_name, header.titles)]
    if not any(field.column in fields.UTILIZATION for field in found.values()):
        return 0
    others = len({*names}.intersection(_GPU_NAMES)) + (times.find(names) is not None)
    return len(found) + others if others or not any(map(cells.is_number, header.titles)) else 0


def read(recording: Recording, path: Path, header: Header, blocks: Iterable[str]) -> Recording:
    is_trace = isinstance(recording, Trace)
    table = Table(path, header, blocks, None if is_trace else recording.damage)
    found, time_at = _fields(table.header), times.find(table.names)
    for at in [*found, *([] if time_at is None else [time_at])]:
        if (is_trace or table.names[0] == "time") and table.names.count(table.names[at]) > 1:
            place = f"{table.path}, line {table.header.line}"
            raise InputError(f"{place}: there are two columns {table.names[at]}")
    clock = None if time_at is None else times.Times(table, time_at)
    recording.clock = clock.clock if clock else episodes.UNTIMED
    gpus = _Gpus(table, recording, time_at)
    for at, field in found.items():
        if field.column == "gpu_busy" and not fields.field_of(table.header.titles[at]):
            refuse_ratios(table, at)
    model_at = _first_of(table.names, _MODEL_NAMES)
    counts, spans = dict[GpuId, int](), dict[GpuId, tuple[int, int]]()
    for batch in gpus.in_order(table):
        columns = _columns(batch, found, is_trace=is_trace)
        moments = clock.read(batch) if clock else None
        kept = []
        for gpu, rows in gpus.split(batch):
            # A line of other text may happen to have as many cells as a row.
            if len(rows) == 1 and gpu not in counts and batch.lines[rows[0]] in recording.damage:
                continue
            recording.count(gpu)
            kept.append((gpu, rows))
        for gpu, rows in kept:
            before = counts.get(gpu, 0)
            counts[gpu] = before + len(rows)
            at_s = np.arange(before, counts[gpu]) if moments is None else moments[rows]
            recording.add(gpu, at_s, {name: values[rows] for name, values in columns.items()})
            if len(rows):
                first, last = batch.lines[rows[[0, -1]]].tolist()
                spans[gpu] = spans.get(gpu, (first,))[0], last
                if model_at is not None:
                    recording.models.setdefault(gpu, batch.cell(model_at, rows[0]))
    recording.find_gpus_that_left(spans, margin=_FEW_ROUNDS * len(spans))
    return recording


def _columns(batch: Batch, found: dict[int, Field], *, is_trace: bool) -> dict[str, Array]:
    columns = {}
    for at, field in found.items():
        strict = is_trace and field.column in _STRICT
        columns[field.column] = figure(batch, at, field, strict=strict)
        if field.column == "gpu_busy" and (lost := batch.matches(at, _LOST)).any():
            columns["lost"] = lost
    return columns


def figure(batch: Batch, at: int, field: Field, *, strict: bool = False) -> Array:
    """Parse a column. Unless it is utilization or `strict`, a bad cell is only unknown."""
    if field.column in CLOCK_REASONS:
        return batch.parse(at, _is_active)
    if field.column == "clock_bits":
        return field.convert(batch.parse(at, _bits))
    strict = strict or field.column in fields.UTILIZATION
    values = batch.numbers(at, percent=field.is_percent, strict=strict)
    if field.is_percent and field.factor != 1:  # a ratio may have been formatted as a percentage
        values = np.where(batch.matches(at, ".*%"), values / field.factor, values)
    converted = field.convert(values)
    wrong = np.isnan(converted) & (values < fields.DCGM_BLANK)
    if strict:
        most = f"{100 / field.factor:g}" if field.is_percent else "any limit"
        batch.reject(at, wrong, f"outside 0 to {most}")
    return converted


def refuse_ratios(table: Table, *positions: int) -> None:
    """Refuse columns of an unknown unit, if their utilization may be a ratio."""
    first, titles = table.first, table.header.titles
    if any(
        first.matches(at, ".*%").any() or re.search("(?i)%|perc|pct", titles[at])
        for at in positions
    ):
        return
    values = np.concatenate([first.numbers(at, percent=True, strict=False) for at in positions])
    if fields.may_be_ratios(values):
        raise InputError(
            f"{table.path}: {titles[positions[0]]} is never over 1, so it may be a ratio",
            hint="save it in percent, with % in its title or its cells",
        )


def groups(batch: Batch, *positions: int) -> Iterator[tuple[list[str], Array]]:
    """Yield each combination of the cells of these columns, with its rows."""
    codes = batch.codes(positions[0])
    for at in positions[1:]:
        pairs = codes * len(batch.distinct(at)) + batch.codes(at)
        codes = np.unique(pairs, return_inverse=True)[1]
    order = np.argsort(codes, kind="stable")
    starts = np.flatnonzero(np.diff(codes[order], prepend=-1)).tolist()
    for start, end in pairwise([*starts, len(order)]):
        yield [batch.cell(at, order[start]) for at in positions], order[start:end]


class _Gpus:
    """Tells which GPU each row is about."""

    def __init__(self, table: Table, recording: Recording, time_at: int | None) -> None:
        names, first = table.names, table.first
        self._seen, self._round, self._notes = 0, 1, recording.notes
        self._host_at = _first_of(names, _HOST_NAMES)
        self._gpu_at = _naming_column(table)
        self._part_at = _first_of(names, ("gpu_i_id",))
        self._is_trace = isinstance(recording, Trace)
        if self._is_trace:
            self._host_at, self._gpu_at = None, _first_of(names, ("gpu",))
        elif self._gpu_at is None and self._host_at is None:
            model_at = _first_of(names, _MODEL_NAMES)
            self._round = _rows_in_a_round(table, time_at)
            if self._round > 1:
                recording.notes.append(
                    f"It has no index, and its rows come in rounds, so they are taken as "
                    f"{self._round} GPUs."
                )
            elif model_at is not None and len(first.distinct(model_at)) > 1:
                self._gpu_at = model_at
            else:
                recording.notes.append("It has no index, so its rows are taken as one GPU's.")

    def in_order(self, table: Table) -> Iterator[Batch]:
        """Yield the rows. Where only their order tells the GPUs apart, a missing one ends them."""
        for batch in table:
            end = min(table.gaps) if self._round > 1 and table.gaps else math.inf
            if len(before := batch.only(np.flatnonzero(batch.lines < end))):
                yield before
            if len(before) < len(batch):
                self._notes.append(f"It is read only up to line {end}, where a row is missing.")
                return

    def split(self, batch: Batch) -> Iterator[tuple[GpuId, Array]]:
        positions = [self._host_at, self._gpu_at, self._part_at]
        present = [at for at in positions if at is not None]
        unnamed = np.zeros(len(batch), bool)
        if self._gpu_at is not None:
            unnamed = batch.matches(self._gpu_at, f"(?s)$|.*{LOST_TEXT}")
            batch.reject(self._gpu_at, unnamed, "which names no GPU")
        for found, rows in groups(batch, *present) if present else ():
            if unnamed[rows[0]]:
                continue
            host, name, part = (
                found[present.index(at)] if at in present else "" for at in positions
            )
            name = name_in(name) if self._is_trace else _as_index(name)
            yield GpuId(host, "/".join(filter(None, [name or UNNAMED, part]))), rows
        for index in range(0 if present else self._round):
            rows = np.arange((index - self._seen) % self._round, len(batch), self._round)
            yield GpuId("", str(index) if self._round > 1 else UNNAMED), rows
        self._seen += len(batch)


def _as_index(name: str) -> str:
    """Undo the decimal that a spreadsheet may have made of an index."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", name)


def _naming_column(table: Table) -> int | None:
    """Return the column that tells the most GPUs apart, and is not a number for each row."""
    positions = [table.names.index(name) for name in _GPU_NAMES if name in table.names]
    counts = {at: len(table.first.distinct(at)) for at in positions}
    most = max(MOST_IN_A_ROUND, len(table.first) - 1)
    return max((at for at in positions if counts[at] <= most), key=counts.__getitem__, default=None)


def _rows_in_a_round(table: Table, time_at: int | None) -> int:
    """Count the GPUs of a query with no index, by its repeated headers or by its times."""
    if table.first and table.repeats:
        sizes = np.diff(np.searchsorted(table.first.lines, table.repeats), prepend=0)
        usual = int(np.median(sizes))
        if np.count_nonzero(sizes != usual) <= len(table.gaps) and usual <= MOST_IN_A_ROUND:
            return max(1, usual)
    if time_at is not None:
        # The GPUs of one round are stamped milliseconds apart.
        moments = times.Times(table, time_at).read(table.first)
        unbroken = np.split(moments, np.searchsorted(table.first.lines, sorted(table.gaps)))
        steps = np.abs(np.diff(max(unbroken, key=len)))
        for size in range(2, min(MOST_IN_A_ROUND, len(steps) // 2) + 1):
            rounds = steps[: len(steps) // size * size].reshape(-1, size)
            pause = int(np.median(rounds, axis=0).argmax()) if table.gaps else size - 1
            if (rounds[:, pause] > 3 * np.delete(rounds, pause, 1).max(axis=1)).mean() >= 0.9:
                return size
    return 1


def _fields(header: Header) -> dict[int, Field]:
    """Return the figures by position. Of two columns for one figure, the first counts."""
    titles, names = header.titles, [*map(column_name, header.titles)]
    found = [(at, fields.field_of(t)) for at, t in enumerate(titles) if "{" not in t]
    if not {"gpu_busy"} & {field.column for _, field in found if field}:
        about_gpus = any(re.search("gpu|index|mem", name) for name in names)
        found += [
            (at, Field("gpu_busy"))
            for at, name in enumerate(names)
            if fields.may_be_utilization(name)
            or (about_gpus and re.fullmatch("util(i[sz]ation)?(_percent|_pct)?", name))
        ]
    first = {field.column: (at, field) for at, field in reversed(found) if field}
    return dict(sorted(first.values()))


def _first_of(names: list[str], wanted: tuple[str, ...]) -> int | None:
    return next((names.index(name) for name in wanted if name in names), None)


def _is_active(cell: str) -> float:
    """Parse a clock reason. dmon has a flag, or the percentage of the time."""
    if cell.isascii() and cell.isdecimal():
        return float(cell) > 0
    return {"active": 1, "not active": 0}.get(cell.lower(), math.nan)


def _bits(cell: str) -> float:
    return (
        int(cell, 16 if "x" in cell else 10)
        if re.fullmatch(r"0x[\dA-Fa-f]{1,16}|\d{1,20}", cell)
        else math.nan
    )
