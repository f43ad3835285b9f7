"""The verdicts of `check`, and a replay's figures and chart."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table

from nodetune.cli.pages import rendering
from nodetune.cli.terminal import plain
from nodetune.cluster.check.pods_file import PodFindings
from nodetune.cluster.check.schedulability import FITS, UNKNOWN

_VERDICT_STYLES = {FITS: "green", UNKNOWN: "yellow"}
_WIDTH, _HEIGHT = 840, 150
_FIGURES = {
    "changes": "Changes of scale",
    "wasted_starts": "Replicas removed before they were ready",
    "overloaded_s": "Seconds with more demand than replicas",
    "gpu_hours": "GPU-hours",
    "final_replicas": "Replicas at the end",
}


def show_pods(out: Console, found: PodFindings) -> None:
    for name, (verdict, reason) in found.pods.items():
        out.print(plain(f"{name}: {verdict}", f"bold {_VERDICT_STYLES.get(verdict, 'red')}"))
        out.print(plain(f"  {reason}"))
    for warning in found.warnings:
        out.print(plain(f"Warning: {warning}", "yellow"))


def figures_table(rules: Mapping[str, Mapping[str, float]]) -> Table:
    table = Table("A simulation", *rules, box=None)
    for key, title in _FIGURES.items():
        table.add_row(title, *(f"{figures[key]:g}" for figures in rules.values()))
    return table


def chart(
    demand: Sequence[float],
    replicas: Mapping[str, tuple[Sequence[int], Sequence[int]]],
    step_s: int,
) -> str:
    """Return an SVG of demand and replicas. `replicas` has each rule's asked and ready counts."""
    top = int(max(*demand, *(max(asked) for asked, _ in replicas.values()))) + 1

    def steps(values: Sequence[float]) -> str:
        corners = (
            f"V{_HEIGHT * (1 - value / top):.1f}H{_WIDTH * number / len(values):.1f}"
            for number, value in enumerate(values, 1)
        )
        return f"M0 {_HEIGHT}{''.join(corners)}"

    panels = {rule: [steps(asked), steps(ready)] for rule, (asked, ready) in replicas.items()}
    minutes = len(demand) * step_s / 60
    size = {"width": _WIDTH, "height": _HEIGHT}
    return rendering.render(
        "replay.svg", demand=steps(demand), panels=panels, top=top, minutes=minutes, **size
    )
