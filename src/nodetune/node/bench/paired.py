"""Takes the user's command through the arms in shuffled rounds, so that drift cancels."""

from __future__ import annotations

import os
import random
import re
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import NamedTuple, TypeVar

from nodetune.model.errors import NodetuneError
from nodetune.node.bench.arena import Arena
from nodetune.node.bench.intervals import paired_ratio
from nodetune.node.bench.layout import (
    ALONE,
    ARMS,
    CONTROL,
    MAIN_PAIRING,
    MOST_NEIGHBOURS,
    Case,
    Group,
    lay_out,
    protection,
)
from nodetune.node.bench.neighbours import LOADS, SPIN
from nodetune.node.bench.program import Program
from nodetune.node.bench.rows import PairedRow, as_json
from nodetune.node.function import node_function
from nodetune.node.linux import files
from nodetune.node.tiers.tier_mode import lowering_mode

_LONGEST_S = 7 * 86400
WINDOWS, RUNS = "windows", "runs"
ROUNDS = {WINDOWS: 40, RUNS: 10}
_WARM_UP_S, _WARM_UP_READINGS = 3, 3
# Queues fill or drain after a change of arm. This part of a window goes by first.
_SETTLING = 0.25
_TRIES = 3

Key = TypeVar("Key")


class Command(NamedTuple):
    text: str
    metric: str | None = None
    lower_is_better: bool = False
    window_s: float = 1.0
    timeout_s: float = 120


class Arm(NamedTuple):
    groups: list[Group]
    load: str | None  # what the neighbours do, if they run


class ArmSample(NamedTuple):
    figure: float
    batch_cpus: float


def _takes_s(command: Command, rounds: int | None, **_: object) -> float:
    # A command that stays silent is ended, so this need only be long enough.
    turns = (rounds or max(ROUNDS.values())) * len(ARMS) * len(LOADS)
    return min(turns * (command.timeout_s + 2 * command.window_s), _LONGEST_S)


@node_function(takes_s=_takes_s)
def compare(
    command: Command,
    arms: Sequence[str] = (),
    loads: Sequence[str] = (),
    rounds: int | None = None,
    cpus: int | None = None,
    request: float | None = None,
) -> list[PairedRow]:
    """Return a row of results for each arm."""
    names = dict.fromkeys([ALONE, *(arms or ("stock", "tiers", lowering_mode()))])
    cases = [
        (Case(command.text, MAIN_PAIRING, name, MOST_NEIGHBOURS, request=request), load)
        for load in dict.fromkeys(loads or [SPIN])
        for name in names
        if name not in (ALONE, CONTROL)
    ]
    quiet = [
        Case(command.text, MAIN_PAIRING, name, 0, request=request) for name in (ALONE, CONTROL)
    ]
    keys = [*((case, None) for case in quiet if case.arm in names), *cases]
    with Arena(cpus) as arena:
        if request and request >= len(arena.cpus):
            raise NodetuneError(f"--request leaves the neighbours none of {len(arena.cpus)} CPUs")
        laid_out = {
            (case, load): Arm(lay_out(case._replace(neighbours=MOST_NEIGHBOURS), arena.cpus), load)
            for case, load in keys
        }
        method, samples = alternate(arena, command, laid_out, rounds)
    alone = [sample.figure for sample in samples[keys[0]]]
    lower_is_better = command.lower_is_better or not command.metric
    rows: list[PairedRow] = []
    for (case, load), own in samples.items():
        figures = [sample.figure for sample in own]
        ratio = paired_ratio(figures, alone)
        rows.append(
            {
                **as_json(case),
                "load": load,
                "unit": "metric" if command.metric else "s",
                "median": _rounded(statistics.median(figures)),
                "runs": [_rounded(figure) for figure in figures],
                "batch_cpus": round(statistics.fmean(sample.batch_cpus for sample in own), 2),
                "protection": protection(case, arena.cpus),
                "ratio": _rounded(ratio.mean),
                "ci95": [_rounded(ratio.low), _rounded(ratio.high)],
                "verdict": ratio.verdict(lower_is_better=lower_is_better),
                "lower_is_better": lower_is_better,
                "method": method,
                "cpus": len(arena.cpus),
                "machine": _machine(),
            }
        )
    return rows


def alternate(
    arena: Arena, command: Command, arms: Mapping[Key, Arm], rounds: int | None
) -> tuple[str, dict[Key, list[ArmSample]]]:
    """Return the method that suits the command, and a sample of each arm for each round.

    The arms have the same cgroups, and the command warms up in the first.
    """
    first = next(iter(arms.values()))
    arena.arrange(first.groups)
    for load in {arm.load for arm in arms.values() if arm.load}:
        arena.add_neighbours(load)
    samples: dict[Key, list[ArmSample]] = {key: [] for key in arms}
    with closing(_Subject(arena, command)) as subject:
        method = WINDOWS if subject.warm_up() else RUNS
        measure = subject.window if method == WINDOWS else subject.whole_run
        rounds = rounds or ROUNDS[method]
        for number in range(1, rounds + 1):
            arena.start_round(number, rounds)
            for key in random.sample(list(arms), len(arms)):
                arena.arrange(arms[key].groups, arms[key].load)
                sample = measure()
                if sample.figure <= 0:
                    raise NodetuneError(
                        "the metric stayed at 0, which has no ratio",
                        hint="print more digits, or raise --window",
                    )
                samples[key].append(sample)
    return method, samples


class _Subject:
    """Measures the command in whatever arm the arena is in."""

    def __init__(self, arena: Arena, command: Command) -> None:
        self._arena, self._command = arena, command
        self._program: Program | None = None

    def close(self) -> None:
        if self._program:
            self._program.close()
            self._arena.end_workload()
        self._program = None

    def warm_up(self) -> bool:
        """Start the command, and return whether it keeps running and printing its metric."""
        program, times = self._start(), []
        while program.next_readings():
            times.append(time.monotonic())
            del times[1:-_WARM_UP_READINGS]
            if len(times) >= _WARM_UP_READINGS and times[-1] - times[0] >= _WARM_UP_S:
                return True
        return False

    def whole_run(self) -> ArmSample:
        program, batch_cpus, readings = self._start(), self._arena.meter_neighbours(), []
        while more := program.next_readings():
            readings += more
        elapsed_s = time.monotonic() - program.started_at
        sample = ArmSample(statistics.median(readings) if readings else elapsed_s, batch_cpus())
        self.close()
        return sample

    def window(self) -> ArmSample:
        """Measure one window. A command that has ended is started again."""
        for _ in range(_TRIES):
            if self._read_for(_SETTLING * self._command.window_s):
                batch_cpus = self._arena.meter_neighbours()
                if readings := self._read_for(self._command.window_s):
                    return ArmSample(self._mean(readings), batch_cpus())
            self.warm_up()
        raise NodetuneError(
            "the command keeps ending before a window is over",
            hint="make it run for longer, or leave out --metric to time whole runs",
        )

    def _read_for(self, seconds: float) -> list[tuple[float, float]]:
        """Return each reading with the time that it covers, up to the first that comes later."""
        assert self._program
        started_at = last_at = time.monotonic()
        found: list[tuple[float, float]] = []
        while last_at < started_at + seconds:
            if not (readings := self._program.next_readings()):
                return []
            now = time.monotonic()
            found += [(reading, (now - last_at) / len(readings)) for reading in readings]
            last_at = now
        return found

    def _mean(self, readings: list[tuple[float, float]]) -> float:
        if self._command.lower_is_better:
            return statistics.fmean(value for value, _ in readings)
        # A plain mean of rates would hide a stall, which is one reading however long it lasts.
        return sum(value * took_s for value, took_s in readings) / sum(s for _, s in readings)

    def _start(self) -> Program:
        self.close()
        text, metric, _, _, timeout_s = self._command
        self._program = Program(text, metric, timeout_s, self._arena.join_workload)
        return self._program


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _machine() -> str:
    model = re.search(r"(?m)^model name\s*: (.*)$", files.read("/proc/cpuinfo"))
    return f"{model[1] if model else os.uname().machine}, Linux {os.uname().release}"
