"""Runs a benchmark on this machine or on hosts, and compares it with a saved one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodetune.files.saved_output import saved_json
from nodetune.model.errors import NodetuneError
from nodetune.node.bench import paired, tier_benchmark
from nodetune.node.bench.rows import BenchRow, PairedRow
from nodetune.node.function import Call, NodeFunction

if TYPE_CHECKING:
    from nodetune.fleet.hosts import Fleet

Row = dict[str, Any]  # one case's results on one host, as in `bench --json`
_QUICK_ROUNDS = 6


@dataclass(frozen=True)
class Benchmark:
    call: Call[list[BenchRow]] | Call[list[PairedRow]]
    duration: str  # in words


@dataclass(frozen=True)
class SavedMedians:
    """The medians of an earlier `bench --json`, by case."""

    path: Path
    medians: dict[tuple[object, ...], float]

    @classmethod
    def read(cls, path: Path) -> "SavedMedians":
        with saved_json(path, "bench", "results") as saved:
            medians = {_case(row): float(row["median"]) for row in saved["results"]}
            if not all(0 <= median < math.inf for median in medians.values()):
                raise ValueError("a median is no measurement")
        return cls(path, medians)


@dataclass(frozen=True)
class BenchResults:
    rows: list[Row]
    errors: dict[str, str]  # by host


def built_in(*, quick: bool) -> Benchmark:
    return Benchmark(
        tier_benchmark.bench.bind(quick), "about 40 s" if quick else "about 12 minutes"
    )


def of_command(
    command: paired.Command,
    *,
    quick: bool,
    arms: Sequence[str],
    loads: Sequence[str],
    rounds: int | None,
    cpus: int | None,
    request: float | None,
) -> Benchmark:
    if quick and not rounds:
        rounds = _QUICK_ROUNDS
    call = paired.compare.bind(command, arms, loads, rounds, cpus, request)
    return Benchmark(call, "some minutes")


def run(benchmark: Benchmark, fleet: "Fleet | None", baseline: SavedMedians | None) -> BenchResults:
    """Measure on every host, or with no fleet in this process."""
    function: NodeFunction[..., Any] = benchmark.call.function
    arguments = benchmark.call.arguments
    by_host: Mapping[str, Sequence[BenchRow] | NodetuneError]
    if fleet:
        fleet.progress(f"Measuring for {benchmark.duration}")
        by_host = fleet.each(lambda remote: remote.call(function, **arguments), quiet=True)
    else:
        by_host = {"local": function(**arguments)}
    errors = {host: str(e) for host, e in by_host.items() if isinstance(e, NodetuneError)}
    results = BenchResults([], errors)
    for host, found in by_host.items():
        if isinstance(found, NodetuneError):
            continue
        rows: list[Row] = [{"host": host, **row} for row in found]
        results.rows.extend(rows)
        if baseline:
            _add_ratios(rows, baseline)
            if not any("baseline_ratio" in row for row in rows):
                errors[host] = (
                    f"{baseline.path} has none of this host's cases, so nothing was compared"
                )
    return results


def _add_ratios(rows: list[Row], baseline: SavedMedians) -> None:
    for row in rows:
        if before := baseline.medians.get(_case(row)):
            row["baseline_ratio"] = round(row["median"] / before, 3)


def _case(row: Row) -> tuple[object, ...]:
    keys = ("host", "workload", "pairing", "arm", "neighbours")
    return *(row[key] for key in keys), row.get("load")
