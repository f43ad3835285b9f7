"""How each reader of users' files grows with ten times its usual input, and how soon it refuses.

Times are CPU times, with the libraries loaded already. In the first table, memory is the peak of
what Python allocates, and for Ansible that of its largest process. Recordings are each read in a
child process, whose peak is given. Name parts of the rows' titles to measure only those.
"""

import gzip
import itertools
import json
import os
import pkgutil
import random
import re
import resource
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from nodetune.fleet import captures
from nodetune.model.errors import InputError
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


def unpacks_to_4_gib(path: Path) -> None:
    path.write_bytes(gzip.compress(bytes(1 << 20)) * 4096)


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
READERS = [
    ANSIBLE,
    Reader("Profile", 100, "sysctls", SYSCTLS, function("profiles.loading:load")),
    Reader("Manifests", 200, "pods", lines(POD), function("cluster.check.workloads:read_pods")),
    Reader("Node groups", 50, "groups", GROUPS, function("cluster.check.node_groups:read")),
    Reader("Kubeconfig", 50, "clusters", kubeconfig, function("kube.config:read")),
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


RECORDING_BYTES, START = 3_000_000, 1_735_689_600
LABELS = 'gpu="{gpu}",UUID="GPU-{gpu}",modelName="NVIDIA H100 80GB HBM3",Hostname="gpu-1"'
METRIC = "DCGM_FI_DEV_GPU_UTIL{{" + LABELS + "}} {busy}\n"
SMI_ROW = "{time}, {gpu}, {busy} %, {mhz} MHz\n"
# The start, the text for each GPU and second, and the end.
FORMATS = {
    "trace": ("time_s,gpu,gpu_busy\n", "{time},{gpu},{busy}\n", ""),
    "nvidia-smi's CSV": ("timestamp, index, utilization.gpu, clocks.sm\n", SMI_ROW, ""),
    "the same, with no header": ("", SMI_ROW, ""),
    "nvidia-smi dmon": ("# gpu  sm  pclk\n", "    {gpu}    {busy}   {mhz}\n", ""),
    "dcgmi dmon": ("#Entity  GPUTL  SMCLK\nID\n", "GPU {gpu}    {busy}   {mhz}\n", ""),
    "/metrics": ("", METRIC, ""),
    "Prometheus's JSON": ('[{"metric":{"UUID":"a"},"values":[', '[{n},"{busy}"],', '[0,"0"]]}]'),
    "Grafana's CSV": ('"Series","Time","Value"\n', '"GPU {gpu}",{time}000,{busy}\n', ""),
    "requests": ("time_s\n", "{time}.{gpu}\n", ""),
}
REFUSED = {
    "nested JSON": ('{"metric":', "[", ""),
    "a long key": ('{"metric":{},"', "a", '":1}'),
    "a long label": ("DCGM_FI_DEV_GPU_UTIL{", "a" * 25_000 + "}} 5\nDCGM_FI_DEV_GPU_UTIL{{", ""),
    "a long cell": ("time_s,gpu_busy\n0,", "1", "x\n"),
    "long numbers": ("index,utilization.gpu\n", "0,{n}" + "1" * 100_000 + "x\n", ""),
    "long titles": ("time_s,a", "_w" * 50_000 + "x\n", ""),
    "a long dmon header": ("# gpu", " " * 1_000_000 + "!\n", ""),
    "accents": ("a", "\u0301\u0323" * 1000, ""),
    "columns": ("time_s,gpu_busy", ",a", ""),
    "GPUs in a table": ("time_s,gpu,gpu_busy\n", "0,{n},1\n1,{n},1\n", ""),
    "GPUs in Grafana's CSV": ("Series,Time,Value\n", "GPU {n},1735689600000,5\n", ""),
    "GPUs in /metrics": ("", METRIC.replace("{gpu}", "{n}"), ""),
    "GPUs in /metrics, with few labels": ("", 'DCGM_FI_DEV_GPU_UTIL{{gpu="{n}"}} 5\n', ""),
    "GPUs in JSON": ("[", '{{"metric":{{"UUID":"{n}"}},"value":[1,"5"]}},', "]"),
    "damaged times": ("timestamp,utilization.gpu\n", "no/{n},5\n", ""),
    "damaged rows": ("index,utilization.gpu\n", "a@" * 99 + "\n", ""),
}


def pieces(row: str) -> Iterator[str]:
    seeded = random.Random(1)
    for n in itertools.count():
        figures = {"busy": seeded.randint(60, 100), "mhz": seeded.randrange(1500, 1995, 15)}
        yield row.format(n=n, time=START + n // 8, gpu=n % 8, **figures)


def write(path: Path, parts: tuple[str, str, str], size: int) -> None:
    start, row, end = parts
    with path.open("w") as file:
        file.write(start)
        for piece in pieces(row * 1000 if len(row) < 3 else row):
            size -= file.write(piece)
            if size <= 0:
                break
        file.write(end)


def measure_in_a_child(name: str, path: Path) -> tuple[float, float]:
    """Return the CPU seconds and the peak MB of reading a recording, or of refusing it."""
    from nodetune.traces import demand, formats, verdicts

    if not (child := os.fork()):
        try:
            if name == "requests":
                demand.read(path, 15)
            else:
                verdicts.diagnose(formats.read(path), None)
        except InputError:
            os._exit(2)
        os._exit(0)
    _, status, usage = os.wait4(child, 0)
    assert os.waitstatus_to_exitcode(status) == (2 if name in REFUSED else 0)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def report_format(name: str, path: Path) -> None:
    write(path, FORMATS[name], RECORDING_BYTES)
    usual_s, usual_mb = measure_in_a_child(name, path)
    write(path, FORMATS[name], 10 * RECORDING_BYTES)
    large_s, large_mb = measure_in_a_child(name, path)
    print(
        f"| {name} | {path.stat().st_size / 1e6 / large_s:.0f} | {large_mb:.0f} "
        f"| {large_s / usual_s:.1f} | {large_mb / usual_mb:.1f} |",
        flush=True,
    )


def report_refusal(name: str, path: Path) -> None:
    write(path, REFUSED[name], 10 * RECORDING_BYTES)
    seconds, peak_mb = measure_in_a_child(name, path)
    print(f"| {name} | {seconds:.2f} | {peak_mb:.0f} |", flush=True)


def is_chosen(title: str) -> bool:
    return any(part.lower() in title.lower() for part in sys.argv[1:] or [""])


def main(path: Path) -> None:
    print("| File | Usual size | ms | MB | Time at 10x | Memory at 10x | Refusal, s |")
    for reader in READERS:
        if is_chosen(reader.name):
            with tempfile.TemporaryDirectory() as folder:
                report(reader, Path(folder, "input"))
    print("\n| Recording of 30 MB | MB/s | MB | Time over 3 MB's | Memory over 3 MB's |")
    for name in FORMATS:
        if is_chosen(f"recording: {name}"):
            report_format(name, path)
    print("\n| Refusal of 30 MB | s | MB |")
    for name in REFUSED:
        if is_chosen(f"refusal: {name}"):
            report_refusal(name, path)


if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.NamedTemporaryFile() as recording:
        main(Path(recording.name))
