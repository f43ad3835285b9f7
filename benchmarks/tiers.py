"""`feed` and `wakeup` in every QoS pairing, held against the rating that the policy gives it.

Needs root and an otherwise idle machine.
Exits 1 if a pairing that is rated protected misses a target.
"""

import argparse
import itertools
import sys

from rich.console import Console
from rich.table import Table

from nodetune.model.tiers import BATCH, LOWER, LOWER_NO_IDLE, NORMAL
from nodetune.node.bench import tier_benchmark, workloads
from nodetune.node.bench.layout import Case, protection
from nodetune.node.tiers.policy.protection import PROTECTED

CLASSES = ("Burstable", "Guaranteed", "BestEffort")
NEIGHBOURS = 16
# An unraised weight grows with the request, so some cases have the weights of 64 CPUs.
LARGE_NODE = 32
LEAST_FEED, MOST_WAKEUP = 0.97, 1.5


def contended(workload: str, arm: str) -> list[Case]:
    groups = [
        (BATCH, 1, itertools.product(CLASSES, CLASSES)),
        (BATCH, LARGE_NODE, itertools.product(CLASSES[:1], CLASSES)),
        (NORMAL, 1, itertools.product(CLASSES[:2], CLASSES[:2])),
    ]
    return [
        Case(workload, "/".join(pairing), arm, NEIGHBOURS, tier, scale)
        for tier, scale, pairings in groups
        for pairing in pairings
    ]


def alone(case: Case) -> Case:
    critical = case.pairing.partition("/")[0]
    return Case(case.workload, f"{critical}/Burstable", "alone", 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arm", choices=[LOWER, LOWER_NO_IDLE, "tiers"], default=LOWER)
    parser.add_argument("--seconds", type=float, default=1.2, help="the length of each run")
    parser.add_argument("--runs", type=int, default=7, help="of each case")
    parser.add_argument("--protected", action="store_true", help="only the pairings rated so")
    arguments = parser.parse_args()
    feeds = contended("feed", arguments.arm)
    if arguments.protected:
        feeds = [case for case in feeds if protection(case, [0, 1]) == PROTECTED]
    wakeups = [case._replace(workload="wakeup") for case in feeds]
    cases = list(dict.fromkeys(c for case in feeds + wakeups for c in (alone(case), case)))
    results = tier_benchmark.compare(cases, workloads.ALL, arguments.seconds, arguments.runs)
    rows = dict(zip(cases, results, strict=True))

    def of_alone(case: Case) -> float:
        return rows[case]["median"] / rows[alone(case)]["median"]

    columns = (
        "Critical / neighbours",
        "Tier",
        "CPUs",
        "Rated",
        "feed",
        "wakeup",
        "p99 µs",
        "alone",
    )
    table, missed = Table(*columns, "", box=None, title=f"The arm {arguments.arm}"), 0
    for feed, wakeup in zip(feeds, wakeups, strict=True):
        rating, runs = rows[feed]["protection"], rows[wakeup]["runs"]
        met = of_alone(feed) >= LEAST_FEED and of_alone(wakeup) <= MOST_WAKEUP
        missed += rating == PROTECTED and not met
        table.add_row(
            feed.pairing,
            feed.neighbour_tier,
            str(2 * feed.scale),
            rating,
            f"{of_alone(feed):.1%}",
            f"{of_alone(wakeup):.2f}x",
            f"{rows[wakeup]['median']:.0f} ({min(runs):.0f}-{max(runs):.0f})",
            f"{rows[alone(wakeup)]['median']:.0f}",
            ("met" if met else "MISSED") if rating == PROTECTED else "",
        )
    Console(width=110).print(table)
    print(f"{missed} protected pairings miss feed {LEAST_FEED:.0%} or wakeup {MOST_WAKEUP}x")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
