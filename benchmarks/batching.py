"""The scale signal against the replicas needed, as a request trace is replayed on simulated vLLM.

    python -m benchmarks.batching [TRACE.csv]

"Needed" is the fewest fixed replicas that give 95% of the trace's requests their first token within
10 s, and is found without the signal. "Needed nearby" is the same for the requests within 5 minutes
of each moment. The trace is played twice in a row, and every step is judged. One run starts from
the replicas needed, and one from 2.
"""

import csv
import sys
from datetime import datetime
from itertools import cycle, product
from pathlib import Path
from statistics import fmean

from nodetune.cluster.scale.scaling import STEP_S
from tests import outside_data
from tests.stand_ins import vllm

WAIT_S, NEARBY_S, FEW = 10, 300, 2
# The card, and how many copies of the trace arrive together, each shifted in time.
SETUPS = {
    "A100": (vllm.A100, 1),
    "L4": (vllm.L4, 1),
    "L4, 2 copies": (vllm.L4, 2),
    "L40S, 3 copies": (vllm.L40S, 3),
    "A100, 8 copies": (vllm.A100, 8),
}


def read(path: Path, copies: int) -> tuple[list[vllm.Request], float]:
    with path.open() as file:
        _, *rows = csv.reader(file)
    times = [datetime.fromisoformat(row[0]).timestamp() for row in rows]
    length = STEP_S * ((times[-1] - times[0]) // STEP_S + 1)
    requests = (
        vllm.Request((at - times[0] + copy * length / copies) % length, int(prompt), int(output))
        for at, (_, prompt, output) in zip(times, rows, strict=True)
        for copy in range(copies)
    )
    return sorted(requests), length


def needed_nearby(requests: list[vllm.Request], card: vllm.Card, steps: int) -> list[int]:
    needed, replicas, reach = [0] * steps, 0, NEARBY_S // STEP_S
    while not all(needed):
        replicas += 1
        total, late = [0] * steps, [0] * steps
        for at, wait in vllm.serve(requests, card, replicas).first_tokens:
            total[int(at // STEP_S)] += 1
            late[int(at // STEP_S)] += wait > WAIT_S
        for step in range(steps):
            near = slice(max(0, step - reach), step + reach)
            if not needed[step] and sum(late[near]) <= 0.05 * sum(total[near]):
                needed[step] = replicas
    return needed


def ratios(signal: list[int], needed: list[int]) -> str:
    each = [asked / need for asked, need in zip(signal, cycle(needed))]
    within = fmean(1 / 1.5 <= ratio <= 1.5 for ratio in each)
    lowest, highest = (
        f"{ratio:.2f} at minute {each.index(ratio) * STEP_S // 60}"
        for ratio in (min(each), max(each))
    )
    return f"mean {fmean(each):.2f}, lowest {lowest}, highest {highest}; within 1.5x {within:.0%}"


def measure(name: str, path: Path, card: vllm.Card, copies: int) -> None:
    requests, length = read(path, copies)
    steps = int(length // STEP_S)
    needed, nearby = vllm.needed(requests, card, WAIT_S), needed_nearby(requests, card, steps)
    print(f"{name}: {needed} needed; nearby, from {min(nearby)} to {max(nearby)}")
    twice = requests + [request._replace(time_s=request.time_s + length) for request in requests]
    for by, start in product(("queue", "utilization"), (needed, FEW)):
        signal, first_tokens = vllm.serve(twice, card, start, by)
        served = vllm.share_within(first_tokens, WAIT_S)
        print(f"  by {by} from {start}: {min(signal)} to {max(signal)}; {served:.0%} in time")
        print(f"    over needed: {ratios(signal, [needed])}")
        print(f"    over needed nearby: {ratios(signal, nearby)}")


if __name__ == "__main__":
    for title, setup in SETUPS.items():
        measure(title, Path(sys.argv[1]) if sys.argv[1:] else outside_data.REQUESTS, *setup)
