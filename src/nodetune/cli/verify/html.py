"""Verify results as one self-contained page."""

import math
import statistics
from collections import Counter, defaultdict
from typing import Any, Literal

from nodetune.checking import summary
from nodetune.checking.results import HostChecks, Results
from nodetune.checking.summary import tally
from nodetune.cli.pages import rendering
from nodetune.cli.terminal import heading
from nodetune.model.cpuset import CpuSet
from nodetune.node.probes.results import Jitter, JitterRun

_LOOPS: tuple[Literal["timer", "gaps"], ...] = ("timer", "gaps")
_OUTLIER_FACTOR = 2
# The plot's axes are logarithmic: 1 µs to 1 s across, and all samples to one in 10,000 down.
_WIDTH, _HEIGHT, _DECADES_ACROSS, _DECADES_DOWN = 360, 140, 6, 4


def report_page(results: Results) -> str:
    hosts = [_host(name, result) for name, result in results.items()]
    p99s = [host["p99_us"] for host in hosts if host["p99_us"] is not None]
    median = statistics.median_low(p99s) if p99s else 0
    outliers = [host for host in hosts if (host["p99_us"] or 0) > _OUTLIER_FACTOR * max(median, 1)]
    hosts.sort(key=lambda host: -host["tally"]["fail"])
    return rendering.render(
        "verify.html",
        heading=heading(),
        hosts=hosts,
        anchors={host["name"]: f"node-{index}" for index, host in enumerate(hosts, 1)},
        groups=summary.failure_groups(results),
        interrupted=summary.interrupted(results),
        setups=summary.setups(results),
        totals=summary.check_totals(results),
        skips=_skips(results),
        outliers=outliers,
        median_p99_us=median,
    )


def _skips(results: Results) -> dict[str, dict[str, list[str]]]:
    """For each check, the hosts that skipped it, by their reason."""
    skips: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for host, result in results.items():
        for check in result["checks"]:
            if check["status"] == "skip":
                skips[check["id"]].setdefault(check["detail"], []).append(host)
    return dict(skips)


def _host(name: str, result: HostChecks) -> dict[str, Any]:
    measured = result["measurements"]
    jitter = measured.get("jitter") or Jitter(emulated=False, measured_s=0, runs=[])
    isolated = [run for run in jitter["runs"] if run["role"] == "isolated"]
    ticks: dict[int, float] = {}
    for run in jitter["runs"]:
        ticks[run["cpu"]] = max(ticks.get(run["cpu"], 0), run["ticks"] / run["seconds"])
    cpus = [
        {"id": cpu, "role": role, "ticks": ticks.get(cpu)}
        for role, listed in measured.get("cpus", {}).items()
        for cpu in CpuSet.parse(str(listed))
        if ticks
    ]
    return {
        "name": name,
        "setup": summary.setup_of(result),
        "judged": [check for check in result["checks"] if check["status"] != "skip"],
        "tally": tally(result["checks"]),
        "cpus": sorted(cpus, key=lambda cpu: cpu["id"]),
        "emulated": jitter["emulated"],
        "ticks": max((ticks[run["cpu"]] for run in isolated), default=None),
        "p99_us": max((run["timer"]["p99_us"] for run in isolated if run["timer"]), default=None),
        "plots": {loop: _curves(jitter["runs"], loop) for loop in _LOOPS if isolated},
    }


def _curves(runs: list[JitterRun], loop: Literal["timer", "gaps"]) -> list[dict[str, str]]:
    """For each role and condition, the share of samples that were at least so long."""
    pooled: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for run in runs:
        if timed := run[loop]:
            for micros, count in timed["buckets"]:
                pooled[run["role"], run["condition"]][micros] += count
    curves = []
    for (role, condition), counts in pooled.items():
        remaining, points = counts.total(), []
        for micros, count in sorted(counts.items()):
            across = min(1, math.log10(max(micros, 1)) / _DECADES_ACROSS)
            down = min(1, math.log10(counts.total() / remaining) / _DECADES_DOWN)
            points.append(f"{_WIDTH * across:.0f},{_HEIGHT * down:.0f}")
            remaining -= count
        curves.append(
            {"role": role, "condition": condition, "points": " ".join(dict.fromkeys(points))}
        )
    return curves
