"""Each CPU's time in interrupts and stolen by a hypervisor, and the devices that interrupt it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from nodetune.model.cpuset import CpuSet
from nodetune.node import files

_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
# Below these a CPU is left alone: a share of its time, and one device's interrupts a second.
_NOTABLE_SHARE, _NOTABLE_RATE = 0.04, 200


@dataclass
class Disturbances:
    """What happened since the last reading, on the CPUs where it was notable."""

    interrupts_s: dict[int, float] = field(default_factory=dict)
    steal_s: dict[int, float] = field(default_factory=dict)
    irqs: dict[int, dict[int, float]] = field(default_factory=dict)  # counts, by CPU and IRQ

    @property
    def cpus(self) -> set[int]:
        return {*self.interrupts_s, *self.steal_s, *self.irqs}


class CpuCounters:
    """Reads /proc/stat, since /proc/interrupts runs to megabytes on a large node."""

    def __init__(self, root: str = "") -> None:
        self._root = root
        self._times: dict[str, list[str]] = {}
        self._counts: list[str] = []

    def read(self, elapsed_s: float) -> Disturbances:
        found, before, self._times = Disturbances(), self._times, {}
        for line in files.read(f"{self._root}/proc/stat").splitlines()[1:]:
            name, _, figures = line.partition(" ")
            if name == "intr":
                self._count_irqs(figures.split()[1:], elapsed_s, found)
                break
            now = self._times[name] = figures.split()[5:8]
            if now != before.get(name, now):
                hard, soft, steal = ((int(a) - int(b)) * _TICK_S for a, b in zip(now, before[name]))
                if hard + soft >= _NOTABLE_SHARE * elapsed_s:
                    found.interrupts_s[int(name[3:])] = hard + soft
                if steal >= _NOTABLE_SHARE * elapsed_s:
                    found.steal_s[int(name[3:])] = steal
        return found

    def name_of(self, irq: int) -> str:
        device = files.read_line(f"{self._root}/sys/kernel/irq/{irq}/actions").strip()
        return f"IRQ {irq} ({device})" if device else f"IRQ {irq}"

    def _count_irqs(self, counts: list[str], elapsed_s: float, found: Disturbances) -> None:
        before, self._counts = self._counts, counts
        for irq, (now, then) in enumerate(zip(counts, before)):
            if now != then and (count := int(now) - int(then)) >= _NOTABLE_RATE * elapsed_s:
                folder = f"{self._root}/proc/irq/{irq}"
                listed = files.read_line(f"{folder}/effective_affinity_list").strip()
                cpus = CpuSet.parse(listed or files.read_line(f"{folder}/smp_affinity_list"))
                for cpu in cpus:
                    found.irqs.setdefault(cpu, {})[irq] = count / len(cpus)
