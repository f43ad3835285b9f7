"""Works out what interrupts and steal take from one pod.

A busy node always has disturbed CPUs, and finding a pod's threads on them is dear. So a CPU that
did the pod no harm is left alone for a while, unless it gets much worse.
"""

from __future__ import annotations

from collections.abc import Mapping

from nodetune.model.cpuset import CpuSet
from nodetune.node.recorder.attribution.losses import NOTABLE_PART, Reading
from nodetune.node.recorder.cpu_counters import Disturbances
from nodetune.node.recorder.interrupt_timer import InterruptTimer

_LEFT_ALONE_S, _MUCH_WORSE = 20, 2.5
_HARMFUL_SHARE = 0.025


class Exposure:
    def __init__(self, timer: InterruptTimer) -> None:
        self._timer = timer
        self._harmless: dict[int, float] = {}  # each CPU's level, when it was found to be
        self._forget_at_s = 0.0

    def suspects(self, levels: Mapping[int, float], cpus: CpuSet, now_s: float) -> set[int]:
        """Return the disturbed CPUs to look for the pod on. Empty `cpus` stand for all."""
        if now_s >= self._forget_at_s:
            self._harmless, self._forget_at_s = {}, now_s + _LEFT_ALONE_S
        return {
            cpu
            for cpu, level in levels.items()
            if (not cpus or cpu in cpus) and level > _MUCH_WORSE * self._harmless.get(cpu, 0)
        }

    def add_losses(
        self, reading: Reading, ran: Mapping[int, float], disturbances: Disturbances
    ) -> list[int]:
        """Add the pod's part of what was taken from each CPU, and return the CPUs to time.

        Args:
            ran: the seconds that the pod ran on each CPU.
        """

        def part(cpu: int, taken: Mapping[int, float]) -> float:
            taken_s = taken.get(cpu, 0)
            return taken_s * min(1, ran[cpu] / max(reading.elapsed_s - taken_s, 1e-3))

        interrupted = [
            cpu
            for cpu in ran.keys() & {*disturbances.interrupts_s, *disturbances.irqs}
            if ran[cpu] >= NOTABLE_PART * reading.elapsed_s
        ]
        timed = self._timer.taken(interrupted)
        reading.steal_s = sum(part(cpu, disturbances.steal_s) for cpu in ran)
        reading.interrupts = {cpu: part(cpu, disturbances.interrupts_s) for cpu in ran}
        for cpu, by_thread in timed.items():
            reading.interrupts[cpu] = sum(by_thread.get(tid, 0) for tid in reading.runs)
        lost_s = reading.steal_s + sum(reading.interrupts.values())
        if lost_s < _HARMFUL_SHARE * reading.elapsed_s:
            untimed = self._timer.will_time(interrupted)
            self._harmless |= {c: n for c, n in disturbances.levels.items() if c not in untimed}
        return interrupted
