"""What the flight recorder costs: its CPU and memory at 250 pods, and its effect on workloads.

The pods are real processes in child cgroups. Run it as root, on a machine that is otherwise idle.
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.agent import resident_mb
from benchmarks.sampler import POD as TRAINER
from nodetune.fleet import bundle
from nodetune.node.recorder.recall import recall
from tests.stand_ins.pod_cgroups import SPIN, PodCgroups

PODS, CRITICAL, WARM_UP_S = 250, 8, 4
RECORDER = """
import sys
sys.path.insert(0, sys.argv[1] + "/nodetune-node")
from nodetune.model.profile import Profile
from nodetune.node.recorder.service import run
run(Profile(), sys.argv[1])
"""
# It computes on one thread, and keeps 99 more asleep.
STEADY = """
import threading, time
for n in range(99):
    threading.Thread(target=threading.Event().wait).start()
while True:
    until = time.thread_time() + 0.002
    while time.thread_time() < until: pass
    time.sleep(0.1)
"""
# A node always has a device that interrupts some CPU thousands of times a second.
READS_THE_DISK = """
import mmap, os, sys, time
disk, page = os.open(sys.executable, os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4096)
while True:
    os.preadv(disk, [page], 0)
    time.sleep(0.0002)
"""
RIVAL = ["sh", "-c", "while :; do :; done"]
WORKLOADS = {
    "feed": "ALL['feed'].run(window)",
    "feed, with no CPU to spare": "feed(window, load_s=0.013, step_s=0.001)",
}
WORKLOAD = """
import contextlib, os, signal, sys
sys.path.insert(0, {root!r} + "/nodetune-node")
from nodetune.node.bench.workloads import *
os.setsid()
window = Window({seconds}, contextlib.nullcontext)
print({call}, flush=True)
os.killpg(0, signal.SIGKILL)
"""


@contextlib.contextmanager
def node_with_pods(critical: int) -> Iterator[tuple[PodCgroups, list[str]]]:
    with tempfile.TemporaryDirectory() as root, contextlib.closing(PodCgroups(Path(root))) as node:
        (node.root / "nodetune-node").write_bytes(bundle.zipapp())
        tiers = ["critical"] * critical + ["normal"] * (PODS - critical)
        cgroups = [node.add_pod(f"pod-{number}", tier) for number, tier in enumerate(tiers)]
        for cgroup in cgroups:
            node.start(cgroup, ["sleep", "infinity"])
        yield node, cgroups


@contextlib.contextmanager
def recording(node: PodCgroups) -> Iterator[int]:
    with subprocess.Popen([bundle.NODE_PYTHON, "-Ic", RECORDER, node.root]) as process:
        os.setpriority(os.PRIO_PROCESS, process.pid, -10)  # as its unit does
        try:
            yield process.pid
        finally:
            process.send_signal(signal.SIGTERM)


def own_cost(title: str, seconds: int, program: str, critical: int = CRITICAL, rivals: int = 0):
    with node_with_pods(critical) as (node, cgroups):
        for cgroup in cgroups[:CRITICAL]:
            node.start(cgroup, program)
        stopped = []  # until all have started, which would otherwise take minutes
        for cgroup in cgroups[PODS - rivals :]:
            stopped.append(node.start(cgroup, RIVAL))
            stopped[-1].send_signal(signal.SIGSTOP)
        node.start("system.slice/reader.service", READS_THE_DISK)
        if rivals:
            node.start(cgroups[0], SPIN)
        time.sleep(WARM_UP_S)
        with recording(node) as pid:
            for process in stopped:
                process.send_signal(signal.SIGCONT)
            time.sleep(2 * WARM_UP_S)
            before = cpu_seconds(pid)
            time.sleep(seconds)
            percent, resident = 100 * (cpu_seconds(pid) - before) / seconds, resident_mb(pid)
            for process in stopped:
                process.kill()
        losing = {e["pod"] for e in recall(None, seconds + 600, None, str(node.root))["episodes"]}
    figures = f"{percent:.2f}% of a core, {resident:.1f} MB, {len(losing)} pods losing time"
    print(f"{title}: {figures}", flush=True)


def effect_on_workloads(pairs: int) -> None:
    with node_with_pods(CRITICAL) as (node, cgroups):
        for name, call in WORKLOADS.items():
            program = WORKLOAD.format(root=str(node.root), seconds=2, call=call)
            ratios, order = [], random.Random(0)
            for _ in range(pairs):
                figures = {}
                for is_on in order.sample([True, False], 2):
                    with recording(node) if is_on else contextlib.nullcontext():
                        time.sleep(1)
                        figures[is_on] = float(node.start(cgroups[0], program).stdout.readline())
                ratios.append(figures[True] / figures[False])
            mean, error = statistics.fmean(ratios), statistics.stdev(ratios) / pairs**0.5
            print(
                f"{name}: {mean:.4f} of its speed without the recorder, standard error {error:.4f}"
            )


def cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--pairs", type=int, default=10)
    options = parser.parse_args()
    own_cost("8 critical pods, mostly asleep", options.seconds, STEADY)
    own_cost("8 critical pods of 20 active threads", options.seconds, TRAINER)
    own_cost("8 critical pods under 16 neighbours", options.seconds, STEADY, rivals=16)
    own_cost("8 critical pods under 242 neighbours", options.seconds, STEADY, rivals=242)
    own_cost("250 critical pods", options.seconds, STEADY, critical=PODS)
    if options.pairs:
        effect_on_workloads(options.pairs)
