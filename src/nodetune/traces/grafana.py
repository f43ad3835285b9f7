"""Reads series that Grafana, or a script, has exported as CSV."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nodetune.traces import fields, rows, times
from nodetune.traces.fields import Field
from nodetune.traces.prometheus import TAKEN, UTILIZATION, gpu_of, labels_of
from nodetune.traces.recording import UNNAMED, GpuId, Recording, Series
from nodetune.traces.table import Array, Batch, Table, Text, column_name, headers

# A legend names a GPU by its labels, index or UUID.
_LEGEND = re.compile(r"(?i)\{|gpu[\W_]?\d|gpu-\w{8}|nvidia\d")
_OTHER_FIGURE = re.compile(r"(?i)temp|power|clock|mem|tensor|fan|energy|\bfb\b")
_SERIES_NAMES = ("series", "metric", "name", "metric_name")


def read(text: Text) -> Recording | None:
    """Read a column for each series, as Grafana joins them by time, or a row for each value."""
    for header in headers(text):
        names = [*map(column_name, header.titles)]
        time_at = times.find(names)
        if time_at is None or names[time_at] == "time_s":
            continue
        others = [at for at, name in enumerate(names) if name and at != time_at]
        legends = [at for at in others if _LEGEND.search(header.titles[at])]
        is_long = "value" in names and bool({*names} & {*_SERIES_NAMES, "uuid", "gpu"})
        # Grafana calls its first column Time, and a legend can be any text.
        below = "".join(text.head[header.line :][:20])
        numbered = all(names[at][-1].isdigit() for at in others)
        alike = len({names[at] for at in others}) == 1
        of_gpus = alike and (fields.field_of(names[-1]) or "gpu" in _panel(text.path).lower())
        is_wide = others and names[time_at] == "time" and (numbered or of_gpus or "%" in below)
        if is_long or legends or is_wide:
            recording = Series(text.path, "a CSV export of series")
            table = Table(text.path, header, text.blocks(header.line), recording.damage)
            clock = times.Times(table, time_at)
            recording.clock = clock.clock
            if is_long:
                _read_long(table, clock, recording, [at for at in others if names[at] != "value"])
            else:
                _read_wide(table, clock, recording, legends or others)
            return recording
    return None


def _read_wide(table: Table, clock: times.Times, recording: Series, positions: list[int]) -> None:
    titles = table.header.titles
    series = {at: _series(table, recording, titles[at], labels_of(titles[at])) for at in positions}
    counts = Counter(titles)
    for at in positions:  # one legend may be that of several hosts' GPUs
        if (found := series[at]) and "{" not in titles[at] and counts[titles[at]] > 1:
            series[at] = GpuId("", f"{titles[at]} (column {at + 1})"), found[1]
    if TAKEN in recording.notes:
        rows.refuse_ratios(table, *(at for at in positions if series[at]))
    for batch in table:
        moments = clock.read(batch)
        for at, (gpu, field) in ((at, found) for at, found in series.items() if found):
            values = rows.figure(batch, at, field)
            recording.add(gpu, moments[values >= 0], {field.column: values[values >= 0]})


def _read_long(table: Table, clock: times.Times, recording: Series, positions: list[int]) -> None:
    value_at = table.names.index("value")
    for batch in table:
        moments = clock.read(batch)
        for field, series in _series_by_field(table, batch, recording, positions).items():
            of_field = np.sort(np.concatenate([within for _, within in series]))
            values = np.empty(len(batch))
            values[of_field] = rows.figure(batch.only(of_field), value_at, field)
            for gpu, within in series:
                recording.add(gpu, moments[within], {field.column: values[within]})
        if TAKEN in recording.notes and batch is table.first:
            rows.refuse_ratios(table, value_at)


def _series_by_field(
    table: Table, batch: Batch, recording: Series, positions: list[int]
) -> dict[Field, list[tuple[GpuId, Array]]]:
    """Return the GPU and the rows of each series, where a table has a row for each value."""
    series = defaultdict(list)
    for cells, within in rows.groups(batch, *positions):
        if len(within) == 1 and batch.lines[within[0]] in recording.damage:
            continue
        labels = {table.names[at]: cell for at, cell in zip(positions, cells, strict=True)}
        legend = next((labels[name] for name in _SERIES_NAMES if name in labels), "")
        if legend and gpu_of(labels).name != UNNAMED:  # so the legend names the figure
            labels["__name__"] = "gpu_busy" if fields.may_be_utilization(legend) else legend
        if found := _series(table, recording, legend, labels | labels_of(legend)):
            gpu, field = found
            recording.count(gpu)
            series[field].append((gpu, within))
    return series


def _series(
    table: Table, recording: Series, legend: str, labels: Mapping[str, str]
) -> tuple[GpuId, Field] | None:
    """Return the GPU and figure of a series in a table, or None if it is of no use."""
    gpu = gpu_of(labels)
    recording.models.setdefault(gpu, labels.get("modelname", ""))
    if name := labels.get("__name__"):
        return (gpu, field) if (field := fields.field_of(name)) else None
    panel = _panel(table.path)
    if _OTHER_FIGURE.search(panel if labels.keys() - _SERIES_NAMES else f"{panel} {legend}"):
        return None
    if TAKEN not in recording.notes:
        recording.notes.append(TAKEN)
    return GpuId("", legend) if legend and gpu.name == UNNAMED else gpu, UTILIZATION


def _panel(path: Path) -> str:
    """Return the title of the panel, after which Grafana names its file."""
    return path.name.rpartition("-data-")[0]
