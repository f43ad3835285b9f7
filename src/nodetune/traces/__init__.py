"""Recordings of GPUs. This module writes our own; `formats` reads it and other tools'.

The readers load numpy and pyarrow, so import them only where a recording is read.
"""

import csv
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from nodetune.diagnosis.summary import Figures
from nodetune.errors import InputError
from nodetune.model.gpu import Sample


def write(path: Path, gpus: Mapping[str, Iterable[Sample]], start_s: float) -> None:
    """Write a trace. Its times count from `start_s`, since spreadsheets round a long number."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["time_s", "gpu", *Figures._fields])
            for gpu, samples in gpus.items():
                time_s = -math.inf
                for sample in samples:
                    # Another tool may give two samples the same second, and a trace may not.
                    time_s = round(max(sample.time_s - start_s, time_s + 0.001), 3)
                    figures = (getattr(sample, column) for column in Figures._fields)
                    writer.writerow([time_s, gpu, *(v if v is None else float(v) for v in figures)])
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
