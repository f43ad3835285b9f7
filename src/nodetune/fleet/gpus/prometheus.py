"""Diagnoses the GPUs whose dcgm-exporter series a Prometheus holds."""

from pathlib import Path

from nodetune.fleet.gpus import recordings
from nodetune.fleet.gpus.findings import GpuFindings, TraceWriter
from nodetune.kube.tokens import read_token, require_safe_url
from nodetune.kube.transport import proxy_of_environment
from nodetune.traces import formats, prometheus


def diagnose(
    url: str,
    *,
    window_s: int,
    until_s: float,
    selector: str,
    token_file: Path | None,
    timeout_s: int,
    write_trace: TraceWriter | None,
) -> GpuFindings:
    require_safe_url(url, has_token=bool(token_file))
    token = read_token(token_file) if token_file else None
    series = prometheus.query(
        url, window_s, until_s, selector, token, timeout_s, proxy_of_environment
    )
    return recordings.diagnose(formats.usable(series), None, write_trace)
