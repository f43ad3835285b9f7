"""Measures what tiers do for a pod among spinning neighbours, in cgroups of its own."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

from nodetune.node.bench import workloads
from nodetune.node.bench.arena import Arena
from nodetune.node.bench.layout import MAIN_PAIRING, Case, lay_out, protection
from nodetune.node.bench.rows import BenchRow, as_json
from nodetune.node.bench.workloads import BenchWorkload
from nodetune.node.function import node_function
from nodetune.node.tiers.tier_mode import lowering_mode

# Twice the usual length, for a slow node.
_QUICK_TAKES_S, _FULL_TAKES_S = 80, 1500
OTHER_PAIRINGS = (
    "Burstable/Guaranteed",
    "Burstable/BestEffort",
    "Guaranteed/Burstable",
    "Guaranteed/Guaranteed",
    "BestEffort/Burstable",
)
_NEIGHBOUR_COUNTS = (4, 8, 16)
_RUNS = 5


@node_function(takes_s=lambda quick: _QUICK_TAKES_S if quick else _FULL_TAKES_S)
def bench(quick: bool) -> list[BenchRow]:
    """Run the quick or the full set of cases, and return a row of results for each."""
    if quick:
        cases = main_arms("feed", MAIN_PAIRING) + main_arms("wakeup", MAIN_PAIRING)
        return compare(cases, workloads.ALL, seconds=0.65)
    cases = []
    for workload in ("feed", "wakeup"):
        cases += main_arms(workload, MAIN_PAIRING, sweep=True)
        cases += [case for pairing in OTHER_PAIRINGS for case in main_arms(workload, pairing)]
    cases += main_arms("fits-request", MAIN_PAIRING) + main_arms("accelerator-bound", MAIN_PAIRING)
    cases.append(Case("syscalls", MAIN_PAIRING, "alone", 0))
    return compare(cases, workloads.ALL, seconds=1.5)


def main_arms(workload: str, pairing: str, *, sweep: bool = False) -> list[Case]:
    """Return a workload's cases. A `sweep` adds two arms, and smaller numbers of neighbours."""
    arms = ("stock", *(("limits", "pinned") if sweep else ()), "tiers", lowering_mode())
    counts = _NEIGHBOUR_COUNTS if sweep else _NEIGHBOUR_COUNTS[-1:]
    contended = (Case(workload, pairing, arm, count) for count in counts for arm in arms)
    return [Case(workload, pairing, "alone", 0), *contended]


def compare(
    cases: list[Case], known: Mapping[str, BenchWorkload], seconds: float, rounds: int = _RUNS
) -> list[BenchRow]:
    """Run the cases in turn for some rounds, and return a row of results for each."""
    # Taking turns spreads any drift in the machine's speed over all arms.
    samples: dict[Case, list[dict[str, float]]] = {case: [] for case in cases}
    with Arena() as arena:
        for round_number in range(1, rounds + 1):
            arena.start_round(round_number, rounds)
            for case in cases:
                groups = lay_out(case, arena.cpus)
                samples[case].append(arena.run(groups, known[case.workload].run, seconds))
    return [
        {
            **as_json(case),
            "unit": known[case.workload].unit,
            "median": _median(runs, "figure"),
            "runs": [round(run["figure"], 2) for run in runs],
            "batch_cpus": _median(runs, "batch_cpus"),
            "protection": protection(case, arena.cpus),
        }
        for case, runs in samples.items()
    ]


def _median(runs: list[dict[str, float]], key: str) -> float:
    return round(statistics.median(run[key] for run in runs), 2)
