"""The results of `gpu test`, for a terminal and as a page. GPUs that did not pass come first."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from nodetune.cli.pages import rendering
from nodetune.cli.terminal import heading, plain
from nodetune.fleet.gpus import speeds
from nodetune.fleet.gpus.selftest import HostGpus
from nodetune.fleet.groups import count
from nodetune.node.gpu.selftest.results import BUSY, FAIL, PASS, UNKNOWN, GpuResult

_STYLES = {FAIL: "bold red", UNKNOWN: "yellow", BUSY: "yellow", PASS: "green"}  # the worst first
_MOST_ROWS_AS_TEXT = 32
_LAUNCH_FIGURES = ("launch_p50_us", "launch_p99_us", "launch_p999_us")
_TITLES = {
    "feed_percent": "Feed %",
    "to_gpu_gb_s": "To GPU",
    "from_gpu_gb_s": "From GPU",
    "far_to_gpu_gb_s": "Far, to",
    "far_from_gpu_gb_s": "Far, from",
    "within_gpu_gb_s": "Within",
    "to_fastest_peer_gb_s": "Peer",
    "compute_gop_s": "Gop/s",
}
_LEGEND = "Launches are in µs, at p50, p99 and p99.9. Copies are in GB/s."


class _Cell(NamedTuple):
    text: str
    is_slow: bool
    of_usual: float | None  # its share of the median of its model


class _Row(NamedTuple):
    host: str
    gpu: GpuResult
    launches: str
    cells: list[_Cell]

    @property
    def place(self) -> str:
        found = self.gpu.measurements
        return str(found.pci if found.index is None else found.index)

    @property
    def title(self) -> str:
        found = self.gpu.measurements
        about = ", ".join(dict.fromkeys(filter(None, [found.name, found.pci, found.uuid])))
        return f"{self.host}, GPU {self.place} ({about})"


def show(out: Console, hosts: Mapping[str, HostGpus]) -> None:
    titles, rows = _table(hosts)
    if not rows:
        return
    table = Table("Host", "GPU", "Verdict", "Launches", *titles, box=None, collapse_padding=True)
    for column in table.columns:
        column.overflow = "fold"
    shown = rows[:_MOST_ROWS_AS_TEXT]
    for row in shown:
        cells = [plain(c.text + "!" * c.is_slow, _STYLES[FAIL] * c.is_slow) for c in row.cells]
        verdict = plain(row.gpu.verdict, _STYLES[row.gpu.verdict])
        table.add_row(plain(row.host), plain(row.place), verdict, row.launches, *cells)
    out.print(table)
    out.print(plain(_LEGEND, "dim"))
    if len(rows) > len(shown):
        out.print(f"And {count(len(rows) - len(shown), 'GPU')} more: see --html or --json.")
    for row in shown:
        if row.gpu.reasons:
            out.print(plain(f"\n{row.title}: {row.gpu.verdict}", _STYLES[row.gpu.verdict]))
            out.print(plain("\n".join(f"  {reason}" for reason in row.gpu.reasons)))
    out.print(plain(f"\n{_headline(hosts)}", "bold"))


def page(hosts: Mapping[str, HostGpus]) -> str:
    titles, rows = _table(hosts)
    return rendering.render(
        "gpu_test.html",
        heading=heading(),
        headline=_headline(hosts),
        legend=_LEGEND,
        titles=titles,
        rows=rows,
        errors={name: host.error for name, host in hosts.items() if host.error},
    )


def _headline(hosts: Mapping[str, HostGpus]) -> str:
    verdicts = Counter(gpu.verdict for host in hosts.values() for gpu in host.gpus)
    parts = [f"{verdicts[verdict]:,} {verdict}" for verdict in _STYLES if verdicts[verdict]]
    if untested := sum(bool(host.error) for host in hosts.values()):
        parts.append(f"{count(untested, 'host')} not tested")
    return f"{count(verdicts.total(), 'GPU')}: {', '.join(parts)}"


def _table(hosts: Mapping[str, HostGpus]) -> tuple[list[str], list[_Row]]:
    """Return the titles of the figures that any GPU has, and a row for each GPU."""
    gpus = [(name, gpu) for name, host in hosts.items() for gpu in host.gpus]
    gpus.sort(key=lambda pair: [*_STYLES].index(pair[1].verdict))
    usual = speeds.usual((gpu for _, gpu in gpus), fewest=1)
    figures = [f for f in _TITLES if any(getattr(gpu.measurements, f) for _, gpu in gpus)]
    rows = []
    for host, gpu in gpus:
        launches = [getattr(gpu.measurements, figure) for figure in _LAUNCH_FIGURES]
        said = "/".join(map(_number, launches)) if any(launches) else "-"
        rows.append(_Row(host, gpu, said, [_cell(gpu, figure, usual) for figure in figures]))
    return [_TITLES[figure] for figure in figures], rows


def _cell(gpu: GpuResult, figure: str, usual: speeds.Usual) -> _Cell:
    value = getattr(gpu.measurements, figure)
    is_a_speed = value and figure in speeds.SPEEDS
    share = value / usual[speeds.kind_of(figure, gpu.measurements)] if is_a_speed else None
    return _Cell(_number(value), figure in gpu.slow, share)


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"
