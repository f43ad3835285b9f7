"""Reads nvidia-smi's `--format=csv,noheader`, where the cells' shapes tell the columns."""

import re
import statistics
from collections import Counter
from itertools import islice, pairwise

from nodetune.model.errors import InputError
from nodetune.traces import rows
from nodetune.traces.recording import Recording
from nodetune.traces.table import DELIMITERS, Header, Text, split

_SHAPES = {
    "timestamp": r"\d{4}[/-]\d\d[/-]\d\d[ T][\d:.+Z-]+|1\d{9}(\.\d+|\d{3})?|\d\d:\d\d:[\d.]+",
    "uuid": r"GPU-[\w-]+",
    "pci.bus_id": r"\w{4,8}:\w\w:\w\w\.\w",
    "percent": r"\d+ %",
    "with a unit": r"[\d.]+ (MiB|W|MHz)",
    "up to 100": r"\d\d?|100",
    "number": r"[\d.]+",
}


def read(text: Text) -> Recording | None:
    # The last line may be cut short.
    lines = [line for line in text.head[:-1] or text.head if line.strip(f" {DELIMITERS}")]
    delimiter = max(DELIMITERS, key="".join(lines[:3]).count)
    cells = [split(line, delimiter) for line in lines]
    width = statistics.mode(map(len, cells)) if cells else 0
    # A spreadsheet pads a title to the table's width.
    cells = [row for row in cells if len(row) == width and (width == 1 or any(row[1:]))]
    titles = [_shape(column) for column in zip(*cells, strict=True)]
    has_units = {"percent", "with a unit"} & {*titles}
    if "up to 100" not in titles and "percent" not in titles:
        return None
    bare = [at for at, title in enumerate(titles) if title == "up to 100"]
    # An index comes first. Without units, nothing but zeros may also be an idle GPU.
    column = [row[bare[0]] for row in cells] if bare else []
    if _counts_gpus(column) and (has_units or "1" in column):
        titles[bare[0]] = "index"
    found = [at for at, t in enumerate(titles) if t == ("percent" if has_units else "up to 100")]
    if len(found) != 1 and not (has_units and _is_gpu_then_memory(cells, found)):
        raise InputError(
            f"{text.path} has no header, so nothing tells which column is utilization",
            hint="if it is nvidia-smi's CSV, put the fields of its --query-gpu on its first line, "
            "such as timestamp,index,utilization.gpu,memory.used",
        )
    titles[found[0]] = "utilization.gpu"
    recording = Recording(text.path, rows.SMI)
    recording.notes.append(f"It has no header, so column {found[0] + 1} is taken as utilization.")
    return rows.read(recording, text.path, Header(delimiter, 0, titles), text.blocks())


def _is_gpu_then_memory(cells: list[list[str]], found: list[int]) -> bool:
    """Return whether these are two adjacent percentages, of which the second is no higher."""
    if len(found) != 2 or found[1] != found[0] + 1:
        return False
    pairs = [row[found[0] : found[1] + 1] for row in cells]
    known = [pair for pair in pairs if all(re.fullmatch(r"(\d\d?|100) %", cell) for cell in pair)]
    return sum(int(gpu[:-2]) - int(memory[:-2]) for gpu, memory in known) >= 0


def _shape(column: tuple[str, ...]) -> str:
    known = [cell for cell in column if not cell.startswith("[")] or [""]
    for title, shape in _SHAPES.items():
        if not re.fullmatch(shape, known[0]):  # a header is no damaged row
            continue
        misfits = (cell for cell in known if not re.fullmatch(shape, cell))
        if next(islice(misfits, _most_damaged(len(known)), None), None) is None:
            return title
    return "text"


def _most_damaged(lines: int) -> int:
    return 0 if lines < 20 else 1 + lines // 200


def _counts_gpus(column: list[str]) -> bool:
    """Return whether a column counts from 0, and starts again in each round."""
    counts = Counter(column)
    size = sum(count > _most_damaged(len(column)) for count in counts.values())
    if not 0 < size <= min(rows.MOST_IN_A_ROUND, len(column) // 2):
        return False
    following = {str(at): str((at + 1) % size) for at in range(size)}
    breaks = sum(following.get(cell) != after for cell, after in pairwise(column))
    return breaks <= 2 * _most_damaged(len(column))
