"""The agent's reply time, CPU and memory, with 250 pods replayed over a real socket.

The runtime is the tests' stand-in, and the cgroups are plain files in memory.
"""

import argparse
import random
import re
import statistics
import tempfile
import time
import uuid
from collections import Counter, defaultdict
from pathlib import Path

from tests.stand_ins import checkpoints
from tests.stand_ins.runtime import StandInRuntime

PODS, REST_S, GPU_SHARE = 250, 45, 0.1
KINDS = [{"tier": "critical"}, {"tier": "batch"}, {"namespace": "kube-system"}, {}]


def add_kubelet_files(runtime: StandInRuntime) -> None:
    """Write what is read at each CreateContainer, for 8 GPUs that are each shared by 8 pods."""
    shared = {str(uuid.uuid4()): [f"GPU-{n // 8}::{n % 8}"] for n in range(64)}
    claimed = {str(uuid.uuid4()): [f"gpu-{n}"] for n in range(8)}
    write = runtime.kubelet.write
    write(checkpoints.DEVICES, checkpoints.devices(shared, numa_node=1))
    write("/var/lib/kubelet/dra_manager_state", checkpoints.claims(claimed))
    write("/usr/lib/systemd/system/kubelet.service", "[Service]\nExecStart=/usr/bin/kubelet\n")
    write(
        "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf",
        "[Service]\nEnvironmentFile=-/etc/default/kubelet\n",
    )
    write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=\n")
    running = runtime.kubelet.root / "run/systemd/units/invocation:kubelet.service"
    running.parent.mkdir(parents=True, exist_ok=True)
    running.symlink_to(uuid.uuid4().hex)


def start_pod(runtime: StandInRuntime, seeded: random.Random, replies: dict) -> dict:
    pod = runtime.make_pod(seeded.randint(1, 300), **seeded.choice(KINDS))
    (runtime.cgroup(pod) / "cpu.pressure").write_text("some avg10=0.00 total=0\n")
    container = {"env": [f"VARIABLE_{n}=value" for n in range(40)]}
    if runtime.reserved and seeded.random() < GPU_SHARE:
        container["env"].append(f"NVIDIA_VISIBLE_DEVICES=GPU-{seeded.randrange(8)}")
    for method, kind, fields in (
        ("StateChange", "StateChange", {"event": 1}),
        ("CreateContainer", "PodCall", {"container": container}),
        ("StateChange", "StateChange", {"event": 6, "container": container}),
    ):
        runtime.call(method, kind, pod=pod, **fields)
        replies[method].append(runtime.reply_s)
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


def measure(runtime: StandInRuntime, starts: int, placement: bool) -> None:
    seeded, replies = random.Random(1), defaultdict(list)
    if placement:
        runtime.place_pods(["0-511", "512-1023"], reserved="0,512")
    add_kubelet_files(runtime)
    runtime.start_agent()
    runtime.accept()
    pid = runtime.agent.pid
    pods = [start_pod(runtime, seeded, replies) for _ in range(PODS)]
    for start in range(1, starts + 1):
        runtime.remove_pod(pods.pop(seeded.randrange(PODS)))
        pods.append(start_pod(runtime, seeded, replies))
        if start % (starts // 5) == 0:
            print(f"after {start} starts: {resident_mb(pid):.1f} MB resident")
    for method, times in replies.items():
        cuts = statistics.quantiles(times, n=100)
        print(
            f"{method}: p50 {1000 * cuts[49]:.2f} ms, p99 {1000 * cuts[98]:.2f} ms, "
            f"max {1000 * max(times):.1f} ms"
        )
    print(f"mode: {runtime.status()['mode'][0]}")
    print("pods by cpuset:", dict(Counter(map(runtime.cpus, pods))))
    before = cpu_seconds(pid)
    time.sleep(REST_S)
    print(f"at rest: {100 * (cpu_seconds(pid) - before) / REST_S:.2f}% of a core")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=10_000, help="of pods, after the first 250")
    parser.add_argument("--kubelet", default="v1.34.3", help="the version that decides the mode")
    parser.add_argument("--placement", action="store_true", help="with gpu-local, and GPU pods")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        stand_in = StandInRuntime(Path(root), arguments.kubelet)
        try:
            measure(stand_in, arguments.starts, arguments.placement)
        finally:
            stand_in.close()
