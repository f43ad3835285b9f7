"""The agent's reply time, CPU and memory, with 250 pods replayed over a real socket.

The runtime is the tests' stand-in, and the cgroups are plain files in memory.
"""

import random
import re
import statistics
import tempfile
import time
from pathlib import Path

from tests.stand_ins.runtime import StandInRuntime

PODS, STARTS, REST_S = 250, 10_000, 45
KINDS = [{"tier": "critical"}, {"tier": "batch"}, {"namespace": "kube-system"}, {}]


def start_pod(runtime: StandInRuntime, seeded: random.Random, replies: list[float]) -> dict:
    pod = runtime.make_pod(seeded.randint(1, 300), **seeded.choice(KINDS))
    container = {"env": [f"VARIABLE_{n}=value" for n in range(40)]}
    for method, kind, fields in (
        ("StateChange", "StateChange", {"event": 1}),
        ("CreateContainer", "PodCall", {"container": container}),
        ("StateChange", "StateChange", {"event": 6, "container": container}),
    ):
        runtime.call(method, kind, pod=pod, **fields)
        replies.append(runtime.reply_s)
    return pod


def resident_mb(pid: int) -> float:
    return (
        int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6
    )


def cpu_seconds(pid: int) -> float:
    return (
        sum(
            int(path.read_text().split()[0])
            for path in Path(f"/proc/{pid}/task").glob("*/schedstat")
        )
        / 1e9
    )


def measure(runtime: StandInRuntime) -> None:
    seeded, replies = random.Random(1), []
    runtime.start_agent()
    runtime.accept()
    pid = runtime.agent.pid
    pods = [start_pod(runtime, seeded, replies) for _ in range(PODS)]
    for start in range(1, STARTS + 1):
        runtime.remove_pod(pods.pop(seeded.randrange(PODS)))
        pods.append(start_pod(runtime, seeded, replies))
        if start % 2000 == 0:
            print(f"after {start} starts: {resident_mb(pid):.1f} MB resident")
    cuts = statistics.quantiles(replies, n=100)
    print(
        f"replies: p50 {1000 * cuts[49]:.2f} ms, p99 {1000 * cuts[98]:.2f} ms, "
        f"max {1000 * max(replies):.1f} ms"
    )
    before = cpu_seconds(pid)
    time.sleep(REST_S)
    print(f"at rest: {100 * (cpu_seconds(pid) - before) / REST_S:.2f}% of a core")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        stand_in = StandInRuntime(Path(root))
        try:
            measure(stand_in)
        finally:
            stand_in.close()
