"""Recordings of GPUs. This module writes our own; `formats` reads it and other tools'.

The readers load numpy, so import them only where a recording is read.
"""

import csv
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from nodetune.model.errors import InputError
from nodetune.model.gpu import Sample
from nodetune.node.gpu.diagnosis.summary import Figures
from nodetune.node.linux import files

# What a spreadsheet evaluates, after any apostrophes, so that a name's own are read back too.
_FORMULA = re.compile(r"'*(\s*[=+@-]|[\t\r\n])")


def write(path: Path, gpus: Mapping[str, Iterable[Sample]], start_s: float) -> None:
    """Write a trace. Its times count from `start_s`, since spreadsheets round a long number."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _replacing(path) as aside, open(aside, "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["time_s", "gpu", *Figures._fields])
            for gpu, samples in gpus.items():
                time_s, name = -math.inf, _as_cell(gpu)
                for sample in samples:
                    # Another tool may give two samples the same second, and a trace may not.
                    time_s = round(max(sample.time_s - start_s, time_s + 0.001), 3)
                    figures = (getattr(sample, column) for column in Figures._fields)
                    cells = (value if value is None else float(value) for value in figures)
                    writer.writerow([time_s, name, *cells])
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _replacing(path: Path) -> AbstractContextManager[str]:
    """Write beside a file, since half of a trace would read as a whole one."""
    is_a_stream = path.exists() and not path.is_file()
    return nullcontext(str(path)) if is_a_stream else files.replacing(str(path.resolve()))


def name_in(cell: str) -> str:
    """Return the name of the GPU that a trace has in this cell."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _as_cell(name: str) -> str:
    # csv quotes only the line ending that it writes, and a bare one would begin another row.
    name = re.sub(r"\r\n?", "\n", name)
    return f"'{name}" if _FORMULA.match(name) else name
