"""The answer of `why` as one HTML page, with a timeline of every pod's episodes."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from nodetune.cli.pages import rendering
from nodetune.fleet.why import MOST_EPISODES
from nodetune.node.recorder.attribution import text
from nodetune.node.recorder.attribution.answer_json import WhyAnswer

_MOST_HOSTS, _MOST_TICKS = 100, 8
_STEPS_S = (
    1,
    5,
    10,
    30,
    60,
    120,
    300,
    600,
    1800,
    *(3600 * h for h in (1, 2, 3, 6, 12, 24, 168, 1440)),
)
_MARGIN = 0.03


class _Axis(NamedTuple):
    start_s: float
    end_s: float

    def percent(self, at_s: float) -> float:
        share = (at_s - self.start_s) / (self.end_s - self.start_s)
        return round(100 * min(1, max(0, share)), 3)

    def place(self, start: str, end: str) -> str:
        """Return the CSS that puts a box between two times."""
        left, right = (self.percent(text.seconds(edge)) for edge in (start, end))
        return f"left:{left}%;width:{right - left:.3f}%"

    def ticks(self) -> list[tuple[float, str]]:
        length_s = self.end_s - self.start_s
        step_s = next((s for s in _STEPS_S if length_s / s <= _MOST_TICKS), _STEPS_S[-1])
        form = "%H:%M:%S" if step_s < 60 else "%H:%M" if length_s <= 86400 else "%b %d %H:%M"
        offset = datetime.fromtimestamp(self.start_s).astimezone().utcoffset()
        first_s = (
            self.start_s + -(self.start_s + (offset.total_seconds() if offset else 0)) % step_s
        )
        times = range(round(first_s), round(self.end_s), step_s)
        return [(self.percent(at_s), f"{datetime.fromtimestamp(at_s):{form}}") for at_s in times]


def timeline(hosts: Mapping[str, WhyAnswer], pod: str | None) -> str:
    """Render the page. `hosts` come worst first."""
    episodes = text.worst_first(hosts)[:MOST_EPISODES]
    drawn = [name for name, found in hosts.items() if found["covered"] or found["episodes"]]
    rows: dict[str, dict[str, list[Any]]] = {name: {} for name in drawn[:_MOST_HOSTS]}
    for number, (host, episode) in enumerate(episodes, 1):
        rows.get(host, {}).setdefault(episode["pod"], []).append((number, episode))
    edges = [
        text.seconds(edge)
        for name in rows
        for pair in (
            *hosts[name]["covered"],
            *((e["start"], e["end"]) for e in hosts[name]["episodes"]),
        )
        for edge in pair
    ]
    # It spans what was recorded, which can be minutes of a window of days.
    margin_s = max(1, _MARGIN * (max(edges, default=0) - min(edges, default=0)))
    return rendering.render(
        "why.html",
        pod=pod,
        hosts=hosts,
        rows=rows,
        hosts_left_out=len(drawn) - len(rows),
        episodes=episodes,
        episodes_left_out=sum(map(text.episode_count, hosts.values())) - len(episodes),
        causes=[c for c in text.TITLES if any(episode["cause"] == c for _, episode in episodes)],
        axis=_Axis(min(edges) - margin_s, max(edges) + margin_s) if edges else None,
        text=text,
    )
