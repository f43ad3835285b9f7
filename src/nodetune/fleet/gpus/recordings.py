"""Diagnoses the GPUs of a recording."""

import contextlib
from pathlib import Path

from nodetune.fleet.gpus.findings import GpuFinding, GpuFindings, TraceWriter
from nodetune.model.errors import InputError
from nodetune.node.gpu.diagnosis.episodes import UNTIMED
from nodetune.traces import formats, verdicts
from nodetune.traces.recording import Recording


def diagnose_file(path: Path, window_s: int | None, write_trace: TraceWriter | None) -> GpuFindings:
    return diagnose(formats.read(path), window_s, write_trace)


def diagnose(
    recording: Recording, window_s: int | None, write_trace: TraceWriter | None
) -> GpuFindings:
    """Judge the recording's last `window_s`, or else all of it, and close it."""
    with contextlib.closing(recording):
        if window_s and recording.clock is UNTIMED:
            raise InputError(f"{recording.source} has no times", hint="leave out --window")
        diagnoses = verdicts.diagnose(recording, window_s)
        if write_trace:
            gpus = recording.gpus.items()
            samples = {name: recording.samples(gpu, window_s) for name, gpu in gpus}
            write_trace(samples, recording.start_s)
    findings = GpuFindings({name: GpuFinding(found) for name, found in diagnoses.items()})
    if note := " ".join([*recording.notes, *recording.damage.notes]):
        findings.notes["recording"] = note
    return findings
