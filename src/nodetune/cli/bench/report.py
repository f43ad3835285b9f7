"""Benchmark results as a table and as a chart."""

from more_itertools import map_reduce
from rich.console import Console
from rich.table import Table

from nodetune.cli.pages import rendering
from nodetune.cli.terminal import plain
from nodetune.fleet.bench import Row


def show(out: Console, rows: list[Row]) -> None:
    for title, group in _panels(rows).items():
        table = Table(
            "Arm", "Neighbours", "Median", "Range", "Of alone", "Batch CPUs", "", box=None
        )
        alone = group[0]["median"]
        for row in group:
            before = f"{row['baseline_ratio']:.2f}x the baseline" if "baseline_ratio" in row else ""
            table.add_row(
                row["arm"],
                str(row["neighbours"]),
                _figure(row["median"]),
                f"{_figure(min(row['runs']))}-{_figure(max(row['runs']))}",
                f"{row['median'] / alone:.2f}x" if alone else "-",
                f"{row['batch_cpus']:.2f}",
                ", ".join(filter(None, [row["protection"], before])),
            )
        out.print(plain(title, "bold"))
        out.print(table)
    if any(row["workload"] == "feed" for row in rows):
        out.print("The accelerator in `feed` is a timed stand-in, not a GPU.")


def chart(rows: list[Row]) -> str:
    """Return an SVG with each arm's median and range, at the largest number of neighbours."""
    most = max((row["neighbours"] for row in rows), default=0)
    panels = {
        title: [row for row in group if row["neighbours"] in (0, most)]
        for title, group in _panels(rows).items()
        if len(group) > 1
    }
    return rendering.render("bench.svg", panels=panels, neighbours=most, figure=_figure)


def _panels(rows: list[Row]) -> dict[str, list[Row]]:
    several_hosts = len({row["host"] for row in rows}) > 1
    title = ("{host}: " if several_hosts else "") + "{workload}, {pairing} ({unit})"
    return map_reduce(rows, title.format_map)


def _figure(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"
