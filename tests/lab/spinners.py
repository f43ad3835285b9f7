"""Runs on the lab node: spins in the given cgroups, and prints the CPUs that each got.

Its argument is a JSON list of cases: the seconds to settle, the seconds to measure, and for each
cgroup its threads, each as the CPU to keep it on, or null.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path


def start(cgroup, number, cpu, release):
    everywhere = range(os.cpu_count())
    if pid := os.fork():
        Path(cgroup, "cgroup.procs").write_text(str(pid))
        # Woken together they would all land on one CPU, and a CPU with no tick pulls none away.
        os.sched_setaffinity(pid, [everywhere[-1 - number] if cpu is None else cpu])
        return pid
    os.read(release, 1)
    if cpu is None:
        os.sched_setaffinity(0, everywhere)
    while True:
        pass


def used_s(cgroup):
    return int(Path(cgroup, "cpu.stat").read_text().split()[1]) / 1e6


def measure(settle_s, seconds, threads):
    reader, writer = os.pipe()
    pids = []
    try:
        for cgroup, cpus in threads.items():
            pids += [start(cgroup, number, cpu, reader) for number, cpu in enumerate(cpus)]
        os.write(writer, b"x" * len(pids))
        time.sleep(settle_s)
        started, before = time.monotonic(), [used_s(cgroup) for cgroup in threads]
        time.sleep(seconds)
        ended, after = time.monotonic(), [used_s(cgroup) for cgroup in threads]
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)
    return [(now - then) / (ended - started) for then, now in zip(before, after, strict=True)]


if __name__ == "__main__":
    print(json.dumps([measure(*case) for case in json.loads(sys.argv[1])]))
