"""Puts a recording's times and episodes into words."""

from __future__ import annotations

import time
from typing import NamedTuple, TypedDict

from nodetune.node.gpu.diagnosis.summary import (
    CLOCKS,
    CPU_WAIT,
    HANG,
    LULL,
    NO_READINGS,
    GpuEpisode,
    Summary,
)

_MOST_NAMED = 3
_NEARLY_ALL = 0.9
_PHRASES = {
    NO_READINGS: "It gave no readings",
    HANG: "It looked hung",
    CPU_WAIT: "Its pod waited for a CPU",
    CLOCKS: "Its clocks were limited",
    LULL: "It had no work",
}


class GpuEpisodeJson(TypedDict):
    kind: str
    start: str
    end: str


class Clock(NamedTuple):
    """How a recording tells the time."""

    pattern: str = ""  # for strftime; without one, the time is a number
    unit: str = "s"

    def at(self, time_s: float) -> str:
        if self.pattern:
            return time.strftime(self.pattern, time.gmtime(time_s))
        return f"{time_s:.0f} s" if self.unit == "s" else f"sample {time_s + 1:.0f}"

    def span(self, seconds: float) -> str:
        return f"{seconds:.0f} {self.unit}"


SECONDS, UNTIMED = Clock(), Clock(unit="samples")
UTC, LOCAL, TIME_OF_DAY = Clock("%Y-%m-%dT%H:%M:%SZ"), Clock("%Y-%m-%dT%H:%M:%S"), Clock("%H:%M:%S")


def notable(summary: Summary, *, lulls: bool) -> dict[str, list[GpuEpisode]]:
    """Return the episodes by kind, longest first. One that fills the window is no episode."""
    longest = _NEARLY_ALL * (summary.last_s + summary.step_s - summary.start_s)
    return {
        kind: found
        for kind in _PHRASES
        if (found := summary.episodes[kind]) and found[0].seconds < longest
        if lulls or kind != LULL
    }


def sentence(kind: str, episodes: list[GpuEpisode], count: int, clock: Clock) -> str:
    named = [
        f"for {clock.span(episode.seconds)} from {clock.at(episode.start_s)}"
        + (f" (CPU wait {episode.cpu_wait:.0f}%)" if kind == CPU_WAIT else "")
        for episode in sorted(episodes[:_MOST_NAMED])
    ]
    more = f", and in {count - len(named)} more episodes" if count > len(named) else ""
    return f"{_PHRASES[kind]} {', '.join(named)}{more}."


def as_json(episodes: dict[str, list[GpuEpisode]], clock: Clock) -> list[GpuEpisodeJson]:
    ordered = sorted((e.start_s, e.end_s, kind) for kind, found in episodes.items() for e in found)
    return [
        {"kind": kind, "start": clock.at(start), "end": clock.at(end)}
        for start, end, kind in ordered
    ]
