"""`nodetune bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from nodetune.checking.baseline import saved_json
from nodetune.cli import shared
from nodetune.errors import NodetuneError
from nodetune.model import documents
from nodetune.node import bench as benchmark
from nodetune.report import bench as report
from nodetune.report.text import console

Rows = list[dict[str, Any]]
# Twice the usual length, for a slow node. --timeout is added to it.
_QUICK_TAKES_S, _FULL_TAKES_S = 80, 1500


@click.command()
@click.argument("inventory", required=False)
@shared.limit_option
@shared.timeout_option
@click.option("--quick", is_flag=True, help="Two workloads and four arms, in under 45 s.")
@shared.file_option("--baseline", help="Compare with a --json saved before apply.")
@shared.file_option("--chart", help="Write a chart as SVG.")
@shared.json_option
def bench(
    inventory: str | None,
    limit: Sequence[str],
    timeout_s: int,
    quick: bool,
    baseline: Path | None,
    chart: Path | None,
    as_json: bool,
) -> int:
    """Measure what tiers do under CPU contention, here or on the inventory's hosts."""
    earlier = _medians(baseline) if baseline else {}
    if inventory:
        by_host = _on_hosts(inventory, limit, timeout_s, quick)
    else:
        by_host = {"local": benchmark.bench(quick)}
    errors = {host: str(e) for host, e in by_host.items() if isinstance(e, NodetuneError)}
    measured = {host: found for host, found in by_host.items() if isinstance(found, list)}
    rows = [{"host": host, **row} for host, found in measured.items() for row in found]
    for row in rows:
        if before := earlier.get(_case(row)):
            row["baseline_ratio"] = round(row["median"] / before, 3)
    if as_json:
        click.echo(documents.dump({"results": rows, "errors": errors}), nl=False)
    else:
        report.show(console(), rows)
    if chart:
        shared.save(chart, report.chart(rows).encode())
    shared.print_errors(errors)
    return int(bool(errors))


def _on_hosts(
    inventory: str, limit: Sequence[str], timeout_s: int, quick: bool
) -> dict[str, Rows | NodetuneError]:
    remotes = shared.connect(inventory, limit, timeout_s)
    from nodetune.deploy.parallel import each

    shared.progress(f"Measuring for about {'40 s' if quick else '12 minutes'}")
    target, takes_s = "nodetune.node.bench:bench", _QUICK_TAKES_S if quick else _FULL_TAKES_S
    return each(remotes, lambda remote: remote.call(target, takes_s=takes_s, quick=quick))


def _case(row: dict[str, Any]) -> tuple[object, ...]:
    return tuple(row[key] for key in ("host", "workload", "pairing", "arm", "neighbours"))


def _medians(path: Path) -> dict[tuple[object, ...], float]:
    with saved_json(path, "bench", "results") as saved:
        return {_case(row): float(row["median"]) for row in saved["results"]}
