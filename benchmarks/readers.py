"""How each reader of users' files grows with ten times its usual input, and how soon it refuses.

Times are CPU times. Memory is the peak of what Python and numpy allocate, and for Ansible that of
its largest process. Give parts of readers' names to measure only those.
"""

import gzip
import json
import os
import pkgutil
import re
import resource
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nodetune.fleet import captures
from nodetune.model.example import example_snapshot

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIIqI4910CfGV/VLbLTy6XXLKZwm/HZQSG/N0iAG0D29c"
POD = """---
apiVersion: v1
kind: Pod
metadata: {{name: pod-{n}}}
spec:
  containers:
    - {{name: main, image: trainer, resources: {{limits: {{cpu: 4, nvidia.com/gpu: 1}}}}}}
"""
SITE = """[gpu:vars]
ansible_become=yes
ansible_ssh_common_args=-J jump.example
ansible_host={{ inventory_hostname }}.example
[gpu]
"""
LEAST_S = 0.3  # a shorter reading is repeated


def lines(row: str, head: str = "") -> Callable[[int], str]:
    return lambda count: head + "".join(row.format(n=n) for n in range(count))


def trace(seconds: int) -> str:
    rows = (f"{at},{gpu},{(at + gpu) % 100}\n" for at in range(seconds) for gpu in range(8))
    return "time_s,gpu,gpu_busy\n" + "".join(rows)


def prometheus(seconds: int) -> str:
    values = [[1_735_689_600 + at, str(at % 100)] for at in range(seconds)]
    labels = ({"__name__": "DCGM_FI_DEV_GPU_UTIL", "UUID": f"GPU-{gpu}"} for gpu in range(8))
    result = [{"metric": metric, "values": values} for metric in labels]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


def kubeconfig(count: int) -> str:
    contexts = lines("- {{name: c{n}, context: {{cluster: c{n}}}}}\n", "contexts:\n")
    clusters = lines("- {{name: c{n}, cluster: {{server: 'https://c.example'}}}}\n", "clusters:\n")
    return contexts(count) + clusters(count)


def capture(count: int) -> bytes:
    machine = example_snapshot()
    for irq in range(count):
        machine.files[f"/proc/irq/{irq}/smp_affinity_list"] = "0-7\n"
    return captures.pack(machine)


def verified(count: int) -> str:
    checks = [{"id": f"check_{n}", "status": "pass", "detail": "x" * 200} for n in range(70)]
    runs = [{"role": "isolated", "timer": {"p99_us": 20}}]
    host = {"checks": checks, "measurements": {"jitter": {"runs": runs}}}
    hosts = {f"gpu-{n}": host for n in range(count)}
    return json.dumps({"version": 1, "hosts": hosts}, indent=2)


def one_gib(path: Path) -> None:
    os.truncate(path, 1 << 30)


def one_long_line(path: Path) -> None:
    path.write_text("time_s,gpu,gpu_busy\n0,0,1\n" + "1" * (64 << 20))


def deep_json(path: Path) -> None:
    path.write_text('{"status": "success", "data": {"result": [{"metric": ' + "[" * (1 << 20))


def unpacks_to_4_gib(path: Path) -> None:
    path.write_bytes(gzip.compress(bytes(1 << 20)) * 4096)


def read_recording(path: Path) -> None:
    from nodetune.traces import formats

    formats.read(path).close()


def read_requests(path: Path) -> None:
    from nodetune.traces import demand

    demand.read(path, 15)


def read_known_hosts(path: Path) -> None:
    from nodetune.fleet.ssh.known_hosts import KnownHosts

    assert KnownHosts([str(path)]).get("gpu-1")


def function(name: str) -> Callable[[Path], object]:
    # Imported late, since a child process's peak memory starts at that of this one.
    return lambda path: pkgutil.resolve_name(f"nodetune.{name}")(path)


class Reader(NamedTuple):
    name: str
    usual: int
    unit: str
    content: Callable[[int], str | bytes]
    read: Callable[[Path], object]
    overfill: Callable[[Path], None] = one_gib


ANSIBLE = Reader(
    "Ansible inventory",
    200,
    "hosts",
    lines("gpu-{n}\n", SITE),
    function("fleet.ansible.conversion:read"),
)
SYSCTLS = lines('"net.ipv4.conf.eth{n}.rp_filter" = 0\n', "[kernel.sysctls]\n")
GROUPS = lines("- {{name: g{n}, maxSize: 8, instanceType: g5.2xlarge}}\n", "nodeGroups:\n")
REQUESTS = lines("{n}.5\n", "time_s\n")
READERS = [
    ANSIBLE,
    Reader("Profile", 100, "sysctls", SYSCTLS, function("profiles.loading:load")),
    Reader("Manifests", 200, "pods", lines(POD), function("cluster.check.workloads:read_pods")),
    Reader("Node groups", 50, "groups", GROUPS, function("cluster.check.node_groups:read")),
    Reader("Kubeconfig", 50, "clusters", kubeconfig, function("kube.config:read")),
    Reader("Recording, CSV", 36_000, "s of 8 GPUs", trace, read_recording, one_long_line),
    Reader("Recording, JSON", 3600, "s of 8 GPUs", prometheus, read_recording, deep_json),
    Reader("Requests", 100_000, "requests", REQUESTS, read_requests, one_long_line),
    Reader("Capture", 2000, "IRQs", capture, captures.load_machine, unpacks_to_4_gib),
    Reader("Baseline", 200, "hosts", verified, function("checking.baseline:timer_p99_limit_us")),
    Reader("known_hosts", 2000, "hosts", lines(f"gpu-{{n}} {KEY}\n"), read_known_hosts),
]


def cpu_s() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def fill(reader: Reader, path: Path, count: int) -> None:
    content = reader.content(count)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def measure(reader: Reader, path: Path, count: int) -> tuple[float, float]:
    """Return the CPU seconds and the peak MB of one reading."""
    fill(reader, path, count)
    started, runs = cpu_s(), 0
    while cpu_s() - started < LEAST_S:
        reader.read(path)
        runs += 1
    seconds = (cpu_s() - started) / runs
    if reader is ANSIBLE:
        return seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    tracemalloc.start()
    reader.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def refusal_s(reader: Reader, path: Path) -> float:
    reader.overfill(path)
    started = cpu_s()
    try:
        reader.read(path)
    except Exception as error:
        if not re.search("limit|over|longer", str(error)):
            raise
        return cpu_s() - started
    raise AssertionError(f"{reader.name} was read past its limit")


def report(reader: Reader, path: Path) -> None:
    fill(reader, path, 30)
    reader.read(path)  # imports are not counted
    usual_s, usual_mb = measure(reader, path, reader.usual)
    large_s, large_mb = measure(reader, path, 10 * reader.usual)
    print(
        f"| {reader.name} | {reader.usual:,} {reader.unit} | {usual_s * 1000:,.0f} "
        f"| {usual_mb:.1f} | {large_s / usual_s:.1f} | {large_mb / usual_mb:.1f} "
        f"| {refusal_s(reader, path):.2f} |",
        flush=True,
    )


if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    print("| File | Usual size | ms | MB | Time at 10x | Memory at 10x | Refusal, s |")
    for chosen in READERS:
        if any(part.lower() in chosen.name.lower() for part in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as folder:
                report(chosen, Path(folder, "input"))
