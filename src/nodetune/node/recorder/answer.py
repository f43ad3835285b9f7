"""Puts episodes and the times that were recorded into the answer of `why`."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from datetime import datetime, timezone
from itertools import groupby

from nodetune.model import paths
from nodetune.model.errors import InputError
from nodetune.model.plan import Plan
from nodetune.node.linux import files
from nodetune.node.recorder.attribution.advice import advise
from nodetune.node.recorder.attribution.answer_json import (
    CulpritJson,
    EpisodeJson,
    GpuBusyJson,
    WhyAnswer,
)
from nodetune.node.recorder.attribution.causes import ITSELF, REAL_TIME
from nodetune.node.recorder.attribution.episodes import Episode, GpuUse
from nodetune.node.recorder.history import Span

MOST_EPISODES = 500
_LEAST_SHARE = 0.01


def read_plan(root: str) -> Plan | None:
    try:
        return Plan.load(files.read(root + paths.PLAN))
    except InputError:
        return None


def answer(
    episodes: Sequence[Episode],
    covered: Sequence[Span],
    window: tuple[float, float],
    notes: list[str],
    plan: Plan | None,
) -> WhyAnswer:
    """Return a host's JSON, with the worst episode first."""
    worst = heapq.nlargest(MOST_EPISODES, episodes, key=lambda episode: episode.lost_s)
    if len(worst) < len(episodes):
        notes = [*notes, f"these are the worst {len(worst)} of {len(episodes)} episodes"]
    return {
        "episodes": [_as_json(episode, plan) for episode in worst],
        "lost_s": round(sum(episode.lost_s for episode in episodes), 2),
        "window": [*map(_rfc_3339, window)],
        "covered": [[_rfc_3339(start_s), _rfc_3339(end_s)] for start_s, end_s in _merged(covered)],
        "notes": notes,
        "error": None,
    }


def _culprits(episode: Episode) -> list[CulpritJson]:
    """Return a row for each culprit, with the cause of the largest part of what it took."""
    rows: list[CulpritJson] = []
    for _, group in groupby(episode.main_culprits, key=lambda part: part[0].identity):
        parts = dict(group)
        largest, share = next(iter(parts)), sum(parts.values()) / episode.lost_s
        if share >= _LEAST_SHARE:
            rows.append(
                {
                    "name": largest.name,
                    "share": round(min(1, share), 3),
                    "cause": largest.cause,
                    "real_time": any(part.detail == REAL_TIME for part in parts),
                    "itself": largest.detail == ITSELF,
                }
            )
    return rows


def _as_json(episode: Episode, plan: Plan | None) -> EpisodeJson:
    return {
        "pod": episode.pod,
        "start": _rfc_3339(episode.start_s),
        "end": _rfc_3339(episode.end_s),
        "lost_s": round(episode.lost_s, 2),
        "cause": episode.cause,
        "culprits": _culprits(episode),
        "from_counters": episode.from_counters_s > episode.lost_s / 2,
        "gpu_busy_percent": _gpu_busy(episode.gpu) if episode.gpu else None,
        "advice": advise(episode, plan),
    }


def _gpu_busy(use: GpuUse) -> GpuBusyJson:
    before = None if use.before is None else round(use.before, 1)
    return {"during": round(use.during, 1), "before": before}


def _merged(spans: Sequence[Span]) -> list[list[float]]:
    merged: list[list[float]] = []
    for span in sorted(spans, key=lambda span: span.start_s):
        if merged and span.start_s <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], span.end_s)
        elif span.end_s > span.start_s:
            merged.append([span.start_s, span.end_s])
    return merged


def _rfc_3339(at_s: float) -> str:
    return datetime.fromtimestamp(round(at_s), timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
