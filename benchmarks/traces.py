"""Speed and peak memory of `gpu diagnose` on recordings of 250 MB.

The ratio is to Python's csv module, which only splits the same file into cells.
"""

import csv
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZE, START = 250_000_000, 1_735_689_600
OURS = "time_s,gpu,gpu_busy,dram_busy,pcie_busy,cpu_busy,cpu_wait,clock_limited,cpu_throttled"
SMI = (
    "timestamp, index, name, utilization.gpu [%], utilization.memory [%], memory.used [MiB], "
    "power.draw [W]"
)
seeded = random.Random(1)


def our_figures() -> str:
    percents = ",".join(f"{seeded.uniform(0, most):.1f}" for most in (90, 20, 100, 25))
    return f"{seeded.randint(60, 100)},{percents},0,0.0"


def smi_figures() -> str:
    busy, memory, used = seeded.randint(60, 100), seeded.randint(0, 90), seeded.randint(1, 81559)
    return (
        f"NVIDIA H100 80GB HBM3, {busy} %, {memory} %, {used} MiB, {seeded.uniform(70, 700):.2f} W"
    )


def write(path: Path, header: str, gpus: int) -> None:
    ours = header == OURS
    figures = itertools.cycle([our_figures() if ours else smi_figures() for _ in range(100_003)])
    with path.open("w") as file:
        size = file.write(f"{header}\n")
        for second in itertools.count():
            if size >= SIZE:
                return
            stamp = "" if ours else time.strftime("%Y/%m/%d %H:%M:%S", time.gmtime(START + second))
            for gpu in range(gpus):
                start = f"{second}.0,GPU-{gpu}," if ours else f"{stamp}.{gpu:03}, {gpu}, "
                size += file.write(f"{start}{next(figures)}\n")


def measure(name: str, path: Path, gpus: int) -> None:
    started = time.process_time()
    with path.open() as file:
        rows = sum(1 for _ in csv.reader(file))
    splitting_s, started = time.process_time() - started, time.monotonic()
    command = [sys.executable, "-m", "nodetune.cli", "gpu", "diagnose", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert len(json.load(process.stdout)["gpus"]) == gpus
        usage = os.wait4(process.pid, 0)[2]
    wall_s, cpu_s = time.monotonic() - started, usage.ru_utime + usage.ru_stime
    print(
        f"{name}, {gpus} GPUs, {rows:,} rows: {SIZE / 1e6 / wall_s:.0f} MB/s "
        f"({SIZE / 1e6 / cpu_s:.0f} MB a CPU second), "
        f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB at peak, "
        f"{cpu_s / splitting_s:.1f}x the CPU time of splitting it",
        flush=True,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, header, gpus in (("trace", OURS, 8), ("trace", OURS, 1), ("nvidia-smi", SMI, 8)):
            write(path := Path(folder, "recording.csv"), header, gpus)
            measure(name, path, gpus)
