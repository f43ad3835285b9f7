"""Each CPU's time in interrupts and stolen by a hypervisor, and the devices that interrupt it."""

from __future__ import annotations

from dataclasses import dataclass, field

from nodetune.model.cpuset import CpuSet
from nodetune.node.linux import files
from nodetune.node.linux.interrupts import KernelStat

# Below these a CPU is left alone: a share of its time, and one device's interrupts a second.
_NOTABLE_SHARE, _NOTABLE_RATE = 0.04, 500
_TYPICAL_INTERRUPT_S = 10e-6
_AFFINITY_FRESH_S = 5


@dataclass
class Disturbances:
    """What happened since the last reading, on the CPUs where it was notable."""

    interrupts_s: dict[int, float] = field(default_factory=dict)
    steal_s: dict[int, float] = field(default_factory=dict)
    irqs: dict[int, dict[int, float]] = field(default_factory=dict)  # counts, by CPU and IRQ

    @property
    def levels(self) -> dict[int, float]:
        """Roughly the seconds that each of these CPUs lost, to compare readings by."""
        return {
            cpu: self.interrupts_s.get(cpu, 0)
            + self.steal_s.get(cpu, 0)
            + _TYPICAL_INTERRUPT_S * self.irq_count(cpu)
            for cpu in {*self.interrupts_s, *self.steal_s, *self.irqs}
        }

    def irq_count(self, cpu: int) -> float:
        return sum(self.irqs.get(cpu, {}).values())


class CpuCounters:
    """Reads /proc/stat, since /proc/interrupts runs to megabytes on a large node."""

    def __init__(self, root: str = "") -> None:
        self._root = root
        self._stat = KernelStat("")
        self._affinities: dict[int, list[int]] = {}
        self._affinities_age_s = 0.0

    def read(self, elapsed_s: float) -> Disturbances:
        before, self._stat = self._stat, KernelStat(files.read(f"{self._root}/proc/stat"))
        found = Disturbances()
        for taken in self._stat.taken_since(before):
            if taken.interrupts_s >= _NOTABLE_SHARE * elapsed_s:
                found.interrupts_s[taken.cpu] = taken.interrupts_s
            if taken.steal_s >= _NOTABLE_SHARE * elapsed_s:
                found.steal_s[taken.cpu] = taken.steal_s
        self._count_irqs(before, elapsed_s, found)
        return found

    def name_of(self, irq: int) -> str:
        device = files.read_line(f"{self._root}/sys/kernel/irq/{irq}/actions").strip()
        return f"IRQ {irq} ({device})" if device else f"IRQ {irq}"

    def _count_irqs(self, before: KernelStat, elapsed_s: float, found: Disturbances) -> None:
        self._affinities_age_s += elapsed_s
        if self._affinities_age_s > _AFFINITY_FRESH_S:
            self._affinities, self._affinities_age_s = {}, 0
        for irq, count in self._stat.irqs_since(before):
            if count >= _NOTABLE_RATE * elapsed_s:
                cpus = self._cpus_of(irq)
                for cpu in cpus:
                    found.irqs.setdefault(cpu, {})[irq] = count / len(cpus)

    def _cpus_of(self, irq: int) -> list[int]:
        if irq not in self._affinities:
            folder = f"{self._root}/proc/irq/{irq}"
            listed = files.read_line(f"{folder}/effective_affinity_list").strip()
            listed = listed or files.read_line(f"{folder}/smp_affinity_list")
            self._affinities[irq] = list(CpuSet.parse(listed))
        return self._affinities[irq]
