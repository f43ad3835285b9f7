"""Prometheus's text format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest


def family(name: str, summary: str, samples: Iterable[tuple[Mapping[str, str], float]]) -> str:
    """Render `nodetune_NAME`: a counter if its name ends in `_total`, or else a gauge."""
    kind = "counter" if name.endswith("_total") else "gauge"
    metric = Metric(f"nodetune_{name.removesuffix('_total')}", summary, kind)
    for labels, value in samples:
        metric.add_sample(f"nodetune_{name}", dict(labels), value)
    return generate_latest(SimpleNamespace(collect=lambda: [metric])).decode()
