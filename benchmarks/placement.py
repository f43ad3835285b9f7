"""A seeded SIMULATION of the three placement schemes beside stock spreading. No GPU is involved.

Jobs of a few made-up workloads arrive at one-GPU nodes. Each declares its peak memory plus a
margin, and uses less, in a wave. The schemes learn each from its last hour, as the extender does.
"""

import math
import random
from statistics import fmean
from typing import NamedTuple

from nodetune.cluster.extender.placement import (
    MINUTES,
    SCHEMES,
    UNUSED_NODE,
    GpuMemoryDemand,
    MemoryProfile,
    Slot,
    forecast,
    score,
)

SEEDS, HOURS, WARM_UP_MINUTES = range(10), 8, 120
NODES, SHARES, TOTAL_MIB = 64, 8, 16000
WORKLOADS, ARRIVALS_A_MINUTE, JOB_MINUTES = 12, 2, (20, 80)


class Workload(NamedTuple):
    low_mib: float
    high_mib: float
    period: float
    phase: float
    declared_mib: float

    @classmethod
    def draw(cls, seeded: random.Random) -> "Workload":
        high = seeded.uniform(2000, 9000)
        wave = seeded.choice([20, 30, 60]), seeded.uniform(0, 2 * math.pi)
        return cls(high * seeded.uniform(0.1, 0.6), high, *wave, high * seeded.uniform(1, 1.5))

    def level(self, minute: int) -> float:
        """From 0 to 1, and mostly low."""
        return ((1 + math.sin(2 * math.pi * minute / self.period + self.phase)) / 2) ** 3


def simulate(scheme: str, seed: int) -> tuple[float, float, float]:
    seeded, noise = random.Random(seed), random.Random(-seed)
    workloads = [Workload.draw(seeded) for _ in range(WORKLOADS)]
    jobs: list[list[tuple[Workload, int]]] = [[] for _ in range(NODES)]
    used: list[list[float]] = [[] for _ in range(NODES)]
    peaks: dict[Workload, dict[int, float]] = {workload: {} for workload in workloads}
    busy, in_use, overflows = [], [], 0
    for minute in range(60 * HOURS):
        jobs = [[job for job in node if job[1] > minute] for node in jobs]
        demands = {
            w: GpuMemoryDemand(w.declared_mib, MemoryProfile.of(seen, minute) if seen else None)
            for w, seen in peaks.items()
        }
        for _ in range(ARRIVALS_A_MINUTE):
            workload, ends = seeded.choice(workloads), minute + seeded.randint(*JOB_MINUTES)
            ranks = {}
            for node in (node for node in range(NODES) if len(jobs[node]) < SHARES):
                liked = UNUSED_NODE * (scheme != "spreading")
                if jobs[node] and scheme != "spreading":
                    gpu = [demands[w] for w, _ in jobs[node]], forecast(used[node][-MINUTES:])
                    slot = Slot.of(scheme, [gpu], TOTAL_MIB, TOTAL_MIB / SHARES)
                    liked = score(scheme, demands[workload], slot)
                # The stock scheduler's spreading breaks the ties.
                ranks[node] = liked, -len(jobs[node])
            chosen = max(ranks, key=ranks.get)
            jobs[chosen].append((workload, ends))
        measured = minute >= WARM_UP_MINUTES
        for node, running in enumerate(jobs):
            total = 0.0
            for w, _ in running:
                mib = (w.low_mib + (w.high_mib - w.low_mib) * w.level(minute)) * noise.uniform(
                    0.95, 1
                )
                peaks[w] = {m: v for m, v in peaks[w].items() if m > minute - MINUTES}
                peaks[w][minute] = max(peaks[w].get(minute, 0), mib)
                total += mib
            used[node] = [*used[node], total] if running else []
            if running and measured:
                busy.append(min(100, sum(10 + 30 * w.level(minute) for w, _ in running)))
                overflows += total > TOTAL_MIB
        if measured:
            in_use.append(sum(map(bool, jobs)))
    return fmean(busy), fmean(in_use), 100 * overflows / len(busy)


if __name__ == "__main__":
    print("A simulation: utilization of the GPUs in use, GPUs in use, GPU-minutes that overflowed")
    for name in ("spreading", *SCHEMES):
        utilization, gpus, overflowed = zip(*(simulate(name, seed) for seed in SEEDS), strict=True)
        print(
            f"{name:12} {fmean(utilization):3.0f}% {fmean(gpus):5.1f} of {NODES} "
            f"{fmean(overflowed):5.2f}% (worst seed {max(overflowed):.2f}%)"
        )
