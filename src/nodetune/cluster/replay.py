"""Simulates a workload's replicas under a trace, by our signal and by the naive rule."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

from nodetune import traces
from nodetune.cluster import scaling
from nodetune.cluster.scaling import STEP_S, Load
from nodetune.errors import InputError
from nodetune.traces.table import Row, Table

Rule = Callable[[list[Load], int, int], int]  # from the loads, and the replicas asked for and ready
_LONGEST_S = 31 * 86400


@dataclass
class Run:
    asked: list[int] = field(default_factory=list)
    ready: list[int] = field(default_factory=list)
    changes: int = 0
    wasted_starts: int = 0  # replicas that were removed before they were ready
    overloaded_s: int = 0

    @property
    def figures(self) -> dict[str, float]:
        return {
            "changes": self.changes,
            "wasted_starts": self.wasted_starts,
            "overloaded_s": self.overloaded_s,
            "gpu_hours": round(sum(self.asked) * STEP_S / 3600, 2),
            "final_replicas": self.asked[-1],
        }


def naive(loads: list[Load], asked: int, ready: int) -> int:
    """Add or remove one replica, by the same thresholds on the last reading alone."""
    busy = loads[-1].total / ready
    return asked + (busy > scaling.UP_PERCENT) - (busy < scaling.DOWN_PERCENT)


class Ours:
    """The signal by utilization, for one run."""

    def __init__(self) -> None:
        self._rise = scaling.LastRise()

    def __call__(self, loads: list[Load], asked: int, ready: int) -> int:
        self._rise.add(loads[-1])
        return scaling.signal(loads, asked, ready, None, self._rise.unlowered_percent).replicas


def simulate(demand: list[float], rule: Rule, replicas: int, most: int, cold_start_s: int) -> Run:
    """Run a rule over each step's demand, in GPUs. Demand beyond the ready replicas is lost."""
    run, loads, ready_at = Run(), list[Load](), [0] * replicas
    for step, wanted in enumerate(demand):
        now, asked = step * STEP_S, len(ready_at)
        ready = sum(at <= now for at in ready_at)
        loads.append(Load(100 * min(wanted, ready), ready))
        run.asked.append(asked)
        run.ready.append(ready)
        run.overloaded_s += STEP_S * (wanted > ready)
        target = min(most, max(1, rule(loads, asked, ready)))
        run.changes += target != asked
        run.wasted_starts += sum(at > now for at in ready_at[target:])
        ready_at = ready_at[:target] + [now + STEP_S + cold_start_s] * (target - asked)
    return run


def read_demand(path: Path, replicas: int, request_gpu_s: float | None) -> list[float]:
    """Read each step's demand in GPUs. By default, requests keep `replicas` half busy."""
    table = Table(path, [("time_s", "gpu_busy"), ("timestamp",), ("time_s",)])
    if "gpu_busy" in table.columns:
        samples = [sample for gpu in traces.samples_of(table).values() for sample in gpu]
        steps = _steps(path, [(s.time_s, s.gpu_busy) for s in samples if s.gpu_busy is not None])
        demand = list[float]()
        for busy in steps:  # a step without a sample is like the one before
            demand.append(replicas * fmean(busy) / 100 if busy else demand[-1])
        return demand
    if others := [name for name in table.columns if "util" in name or "gpu" in name]:
        raise InputError(f"{path} has a column {others[0]}", hint="name its utilization gpu_busy")
    arrivals = [(_arrival(table, row), _requests(table, row)) for row in table.rows]
    counts = [sum(step) for step in _steps(path, arrivals)]
    if not any(counts):
        raise InputError(f"{path} has no requests")
    each = request_gpu_s / STEP_S if request_gpu_s else replicas / 2 / fmean(counts)
    return [count * each for count in counts]


def _requests(table: Table, row: Row) -> float:
    return (table.number(row, "requests", 1e12) or 0) if "requests" in table.columns else 1


def _arrival(table: Table, row: Row) -> float:
    if "time_s" in table.columns:
        return traces.time_of(table, row)
    try:
        moment = datetime.fromisoformat(row.cells["timestamp"])
    except ValueError:
        raise InputError(
            f"{row.place}: timestamp is {row.cells['timestamp']!r:.40}",
            hint="write it like 2025-01-31 18:17:03, or give seconds in a column time_s",
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _steps(path: Path, points: list[tuple[float, float]]) -> list[list[float]]:
    times = sorted({time_s for time_s, _ in points})
    if not times or not STEP_S <= times[-1] - times[0] <= _LONGEST_S:
        raise InputError(f"the known rows of {path} must span from {STEP_S} s to 31 days")
    steps: list[list[float]] = [[] for _ in range(math.floor((times[-1] - times[0]) / STEP_S) + 1)]
    for time_s, value in points:
        steps[math.floor((time_s - times[0]) / STEP_S)].append(value)
    return steps
