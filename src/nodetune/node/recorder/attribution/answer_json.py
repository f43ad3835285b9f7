"""One host's answer to `why`, as `--json` prints it. Times are in RFC 3339."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict


class CulpritJson(TypedDict):
    name: str
    share: float  # of the episode's lost time
    cause: str
    real_time: bool
    itself: bool


class GpuBusyJson(TypedDict):
    during: float
    before: float | None


class EpisodeJson(TypedDict):
    pod: str
    start: str
    end: str
    lost_s: float
    cause: str
    culprits: list[CulpritJson]
    from_counters: bool
    gpu_busy_percent: GpuBusyJson | None
    advice: str


Episodes = list[EpisodeJson]
if not TYPE_CHECKING:
    # `wire` then takes the list as it is. Checking a fleet's million episodes would take long.
    Episodes = list


class _Recorded(TypedDict):
    episodes: Episodes  # the worst first
    lost_s: float
    window: list[str] | None  # its start and its end, unless the host has an error
    covered: list[list[str]]  # the start and the end of each time that was recorded
    notes: list[str]
    error: str | None


class WhyAnswer(_Recorded, total=False):
    watched: bool  # and not read from the history
    episodes_left_out: int  # by the controller, for worse ones of other hosts
