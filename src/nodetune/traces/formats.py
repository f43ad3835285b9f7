"""Tells a recording's format from its first lines."""

import re
from pathlib import Path

from nodetune.files.text_files import open_text
from nodetune.model.errors import InputError
from nodetune.node.gpu.diagnosis import episodes
from nodetune.traces import dmon, fields, grafana, headerless, prometheus, rows
from nodetune.traces.recording import Recording
from nodetune.traces.table import Text

_READERS = (
    prometheus.read_json,
    prometheus.read_exposition,
    dmon.read,
    rows.read_with_header,
    grafana.read,
    headerless.read,
)
_NOT_READ = {
    r"<nvidia_smi_log>": "the XML of nvidia-smi -q -x",
    r"=+NVSMI LOG=+": "the report of nvidia-smi -q",
    r"\| NVIDIA-SMI \d": "the table of plain nvidia-smi",
    r"#.*\bgpu\s+pid\s": "the output of nvidia-smi pmon, with processes in place of GPUs",
    r"(?i)\bpid *,.*used_(gpu_)?memory": "nvidia-smi's list of processes",
    r"ROCm System Management|GPU use \(%\)": "the output of rocm-smi",
    r"\bGR3D_FREQ\b": "the output of tegrastats",
    r'"(panels|frames)"\s*:': "Grafana's JSON",
    r'"status"\s*:\s*"error"': "an error from Prometheus",
}
_HOW = (
    "record with `nvidia-smi --query-gpu=timestamp,index,utilization.gpu,utilization.memory,"
    "power.draw,power.limit --format=csv -l 1 > gpus.csv` for some minutes, "
    "or use `nodetune gpu diagnose --prometheus URL`"
)


def read(path: Path) -> Recording:
    with open_text(path) as stream:
        text = Text(path, stream)
        if recording := recognize(text):
            return recording
    raise InputError(
        f"{path} has no column of GPU utilization, such as gpu_busy or utilization.gpu", hint=_HOW
    )


def recognize(text: Text) -> Recording | None:
    """Read a recording, or return None if the text is of no known format."""
    start = "\n".join(line[:1000] for line in text.head[:50])
    for pattern, kind in _NOT_READ.items():
        if re.search(pattern, start):
            raise InputError(f"{text.path} is {kind}, which nodetune does not read", hint=_HOW)
    recording = next(filter(None, (reader(text) for reader in _READERS)), None)
    return recording and usable(recording)


def usable(recording: Recording) -> Recording:
    """Refuse a recording that cannot be judged, and note what limits one that can."""
    about = f"{recording.source} is {recording.kind}"
    utilization = recording.columns.intersection(fields.UTILIZATION)
    if not utilization:
        raise InputError(f"{about}, with no GPU utilization", hint=_HOW)
    if recording.is_single_reading:
        raise InputError(f"{about}, with a single reading, and a verdict takes a series", hint=_HOW)
    if utilization == {"sm_busy"}:
        recording.notes.append("SM activity stands in for utilization, which may be higher.")
    if recording.clock is episodes.UNTIMED:
        recording.notes.append("It has no times, so its samples are numbered.")
    return recording
