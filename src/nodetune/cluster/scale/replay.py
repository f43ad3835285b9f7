"""Simulates a workload's replicas under a trace, by our signal and by the naive rule."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from nodetune.cluster.scale import scaling
from nodetune.cluster.scale.scaling import STEP_S, Load

Rule = Callable[[list[Load], int, int], int]  # from the loads, and the replicas asked for and ready


@dataclass
class Simulation:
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


def simulate(
    demand: list[float], rule: Rule, replicas: int, most: int, cold_start_s: int
) -> Simulation:
    """Run a rule over each step's demand, in GPUs. Demand beyond the ready replicas is lost."""
    run, loads, ready_at = Simulation(), list[Load](), [0] * replicas
    for step, wanted in enumerate(demand):
        now, asked = step * STEP_S, len(ready_at)
        ready = sum(at <= now for at in ready_at)
        served = 100 * min(wanted, ready)
        # It does not batch, so its GPUs' activity is their utilization.
        loads.append(Load(served, ready, activity=served / ready))
        run.asked.append(asked)
        run.ready.append(ready)
        run.overloaded_s += STEP_S * (wanted > ready)
        target = min(most, max(1, rule(loads, asked, ready)))
        run.changes += target != asked
        run.wasted_starts += sum(at > now for at in ready_at[target:])
        ready_at = ready_at[:target] + [now + STEP_S + cold_start_s] * (target - asked)
    return run


def simulate_both(
    demand: list[float], replicas: int, most: int, cold_start_s: int
) -> dict[str, Simulation]:
    """Run the naive rule and ours, and return the runs by their names in a report."""
    return {
        "naive": simulate(demand, naive, replicas, most, cold_start_s),
        "nodetune": simulate(demand, Ours(), replicas, most, cold_start_s),
    }


def read_demand(
    path: Path, replicas: int, request_gpu_s: float | None, say: Callable[[str], object]
) -> list[float]:
    """Read each step's demand in GPUs. By default, requests keep `replicas` half busy."""
    from nodetune.traces import demand  # it loads numpy, which `cluster serve` has no use for

    found = demand.read(path, STEP_S)
    for note in found.left_out:
        say(note)
    if not found.of_requests:
        return [replicas * busy / 100 for busy in found.steps]
    each = request_gpu_s / STEP_S if request_gpu_s else replicas / 2 / fmean(found.steps)
    return [count * each for count in found.steps]
