"""`nodetune bench`."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from nodetune.checking.baseline import saved_json
from nodetune.cli import shared, values
from nodetune.cli.bench import report, workload
from nodetune.cli.terminal import console
from nodetune.model import documents
from nodetune.model.errors import NodetuneError
from nodetune.node.bench import paired, tier_benchmark
from nodetune.node.bench.layout import ARMS
from nodetune.node.bench.neighbours import LOADS
from nodetune.node.function import Call

Rows = list[dict[str, Any]]
_QUICK_ROUNDS = 6


class _Job(NamedTuple):
    call: Call[Rows]
    about: str


def _checked_pattern(context: object, option: object, pattern: str | None) -> str | None:
    try:
        return pattern and re.compile(pattern).pattern
    except re.error as error:
        raise click.BadParameter(f"it is not a regular expression: {error}") from None


@click.command()
@click.argument("inventory", required=False)
@shared.limit_option
@shared.timeout_option
@click.option("--quick", is_flag=True, help="Two workloads and four arms, in under 45 s.")
@click.option("--command", metavar="COMMAND", help="Measure your own workload, run by sh as root.")
@click.option(
    "--metric",
    metavar="REGEX",
    callback=_checked_pattern,
    help="Finds its figure in each line, in a group. Default: the time that it takes.",
)
@click.option("--lower-is-better", is_flag=True, help="The metric is a time, and not a rate.")
@click.option(
    "--rounds",
    type=click.IntRange(2, 1000),
    metavar="N",
    help="Default: 40 of windows, or 10 for a command that ends.",
)
@click.option(
    "--window",
    type=values.Number(0.1, 3600),
    metavar="SECONDS",
    help="The least time in one arm. Default: 1.",
)
@click.option(
    "--arm",
    "arms",
    type=click.Choice(ARMS),
    multiple=True,
    help="Compare only these with alone. Default: stock, tiers and this kernel's lower.",
)
@click.option(
    "--load",
    "loads",
    type=click.Choice(list(LOADS)),
    multiple=True,
    help="What the neighbours do. Default: spin.",
)
@click.option("--cpus", type=click.IntRange(2), metavar="N", help="Default: all that no pod holds.")
@click.option(
    "--request",
    type=values.Number(0.001, 1 << 16),
    metavar="CPUS",
    help="Its pod's CPU request. Default: a quarter of the CPUs.",
)
@shared.output_option("--html", help="Write a one-page report of --command.")
@shared.file_option("--baseline", help="Compare with a --json saved before apply.")
@shared.output_option("--chart", help="Write a chart as SVG.")
@shared.json_option
def bench(
    inventory: str | None,
    limit: Sequence[str],
    timeout_s: int,
    quick: bool,
    html: Path | None,
    baseline: Path | None,
    chart: Path | None,
    as_json: bool,
    **own: Any,
) -> int:
    """Measure what tiers do under CPU contention, here or on the inventory's hosts."""
    earlier = _medians(baseline) if baseline else {}
    if own["command"] is None:
        _refuse_options_of_a_command({**own, "html": html})
        job = _built_in(quick)
    elif chart:
        raise click.UsageError("--chart draws the built-in workloads; use --html with --command")
    else:
        job = _own_workload(quick, timeout_s, **own)
    if inventory:
        by_host = _on_hosts(inventory, limit, timeout_s, job)
    else:
        by_host = {"local": job.call.function(**job.call.arguments)}
    errors = {host: str(e) for host, e in by_host.items() if isinstance(e, NodetuneError)}
    measured = {host: found for host, found in by_host.items() if isinstance(found, list)}
    rows = [{"host": host, **row} for host, found in measured.items() for row in found]
    for row in rows:
        if before := earlier.get(_case(row)):
            row["baseline_ratio"] = round(row["median"] / before, 3)
    compared = {row["host"] for row in rows if "baseline_ratio" in row}
    for host in measured:
        if baseline and host not in compared:
            errors[host] = f"{baseline} has none of this host's cases, so nothing was compared"
    if as_json:
        click.echo(documents.dump({"results": rows, "errors": errors}), nl=False)
    else:
        (workload if own["command"] else report).show(console(), rows)
    if html and rows:
        shared.save(html, workload.page(rows).encode())
    if chart:
        shared.save(chart, report.chart(rows).encode())
    shared.print_errors(errors)
    return int(bool(errors))


def _built_in(quick: bool) -> _Job:
    about = f"about {'40 s' if quick else '12 minutes'}"
    return _Job(tier_benchmark.bench.bind(quick), about)


def _own_workload(
    quick: bool,
    timeout_s: int,
    command: str,
    metric: str | None,
    lower_is_better: bool,
    window: float | None,
    **arguments: Any,
) -> _Job:
    if not command.strip():
        raise click.UsageError("--command is empty")
    asked = paired.Command(command, metric, lower_is_better, window or 1, timeout_s)
    arguments["rounds"] = arguments["rounds"] or (_QUICK_ROUNDS if quick else None)
    return _Job(paired.compare.bind(asked, **arguments), "some minutes")


def _refuse_options_of_a_command(given: dict[str, Any]) -> None:
    for option in click.get_current_context().command.params:
        if given.get(option.name or ""):
            raise click.UsageError(f"{option.opts[0]} needs --command")


def _on_hosts(
    inventory: str, limit: Sequence[str], timeout_s: int, job: _Job
) -> dict[str, Rows | NodetuneError]:
    remotes = shared.connect(inventory, limit, timeout_s)
    from nodetune.fleet.parallel import each

    shared.progress(f"Measuring for {job.about}")
    return each(remotes, lambda host: host.call(job.call.function, **job.call.arguments))


def _case(row: dict[str, Any]) -> tuple[object, ...]:
    keys = ("host", "workload", "pairing", "arm", "neighbours")
    return *(row[key] for key in keys), row.get("load")


def _medians(path: Path) -> dict[tuple[object, ...], float]:
    with saved_json(path, "bench", "results") as saved:
        medians = {_case(row): float(row["median"]) for row in saved["results"]}
        if not all(0 <= median < math.inf for median in medians.values()):
            raise ValueError("a median is no measurement")
        return medians
