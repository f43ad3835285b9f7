"""What interrupted each CPU between two moments."""

from __future__ import annotations

import os
import re
import time

from nodetune.model.errors import NodetuneError
from nodetune.node.linux import files
from nodetune.node.linux.interrupts import KernelStat, parse_counts
from nodetune.node.probes.results import CpuInterrupts, CpuSharing, OtherTask
from nodetune.node.probes.threads import Thread

_TICK_SOURCES = re.compile(r"^LOC$|^HVS$|arch_timer|riscv-timer")
_IPI_ROWS = re.compile(r"RES|CAL|TLB|IWI|IPI\d+")
_TENANTS = ("pod", "unconfined")  # the owners whose threads may use isolated CPUs


class Counters:
    def __init__(self) -> None:
        self._interrupts = _read("/proc/interrupts")
        self.at = time.monotonic()
        self._softirqs = _read("/proc/softirqs")
        self._stat = KernelStat(_read("/proc/stat"))

    def since(self, earlier: Counters, cpus: list[int]) -> dict[int, CpuInterrupts]:
        seconds = self.at - earlier.at
        interrupts = _growth(earlier._interrupts, self._interrupts, cpus)
        softirqs = _growth(earlier._softirqs, self._softirqs, cpus)
        steal_s = {taken.cpu: taken.steal_s for taken in self._stat.taken_since(earlier._stat)}
        found: dict[int, CpuInterrupts] = {}
        for cpu in cpus:
            rows = [(row, name, count[cpu]) for row, name, count in interrupts if count[cpu] > 0]
            ticks = [r for r in rows if _TICK_SOURCES.search(r[0]) or _TICK_SOURCES.search(r[1])]
            found[cpu] = {
                "seconds": round(seconds, 2),
                "ticks": sum(count for _, _, count in ticks),
                "irqs": [
                    {"irq": int(row), "name": name, "count": count}
                    for row, name, count in rows
                    if row.isdigit() and (row, name, count) not in ticks
                ],
                "ipis": {row: count for row, _, count in rows if _IPI_ROWS.fullmatch(row)},
                "softirqs": {row: count[cpu] for row, _, count in softirqs if count[cpu] > 0},
                "steal_percent": round(100 * steal_s.get(cpu, 0.0) / seconds, 1),
            }
        return found


def sharing(
    before: dict[int, Thread], after: dict[int, Thread], worker_on: dict[int, int]
) -> dict[int, CpuSharing]:
    """Who else ran on each worker's CPU, by where each was last seen: exact if it is pinned."""
    tasks: dict[int, OtherTask] = {}
    for thread in after.values():
        earlier = before.get(thread.id, thread._replace(ran_ns=0, slices=0))
        if thread.ran_ns > earlier.ran_ns and thread.id != os.getpid():
            tasks[thread.id] = {
                "name": thread.name,
                "pid": thread.id,
                "owner": thread.owner,
                "ms": (thread.ran_ns - earlier.ran_ns) // 10**6,
                "times": thread.slices - earlier.slices,
            }
    pods_ran = any(task["owner"] in _TENANTS for task in tasks.values())
    found: dict[int, CpuSharing] = {}
    for cpu, worker in worker_on.items():
        others = [task for pid, task in tasks.items() if after[pid].cpu == cpu and pid != worker]
        # Pods' threads roam, so the preemptions that nothing else explains are put down to them.
        explained = sum(task["times"] for task in others if task["owner"] not in _TENANTS)
        preemptions = tasks[worker]["times"] if worker in tasks else 0
        unexplained = max(0, preemptions - explained)
        found[cpu] = {
            "tasks": sorted(others, key=lambda task: -task["ms"]),
            "preemptions_by_pods": unexplained if pods_ran else 0,
        }
    return found


def _read(path: str) -> str:
    if text := files.read(path):
        return text
    raise NodetuneError(f"cannot read {path}")


def _growth(before: str, after: str, cpus: list[int]) -> list[tuple[str, str, dict[int, int]]]:
    """Return each row's label, its device, and how often it fired on each of the CPUs."""
    earlier, grown = parse_counts(before, cpus), []
    for label, row in parse_counts(after, cpus).items():
        old = earlier[label].counts if label in earlier else {}
        grown.append((label, row.device, {cpu: row.counts[cpu] - old.get(cpu, 0) for cpu in cpus}))
    return grown
