"""CPU time and peak memory of reading each format of recording, at 3 MB and at 30 MB.

It then times the refusal of files of 30 MB that are past a limit, or that are built to be slow.
Each file is read in a child that has the libraries loaded already.
"""

import itertools
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from nodetune.model.errors import InputError
from nodetune.traces import demand, formats, verdicts

USUAL, START = 3_000_000, 1_735_689_600
LABELS = 'gpu="{gpu}",UUID="GPU-{gpu}",modelName="NVIDIA H100 80GB HBM3",Hostname="gpu-1"'
SMI_ROW = "{time}, {gpu}, {busy} %, {mhz} MHz\n"
# The start, the text for each GPU and second, and the end.
FORMATS = {
    "trace": ("time_s,gpu,gpu_busy\n", "{time},{gpu},{busy}\n", ""),
    "nvidia-smi's CSV": ("timestamp, index, utilization.gpu, clocks.sm\n", SMI_ROW, ""),
    "the same, with no header": ("", SMI_ROW, ""),
    "nvidia-smi dmon": ("# gpu  sm  pclk\n", "    {gpu}    {busy}   {mhz}\n", ""),
    "dcgmi dmon": ("#Entity  GPUTL  SMCLK\nID\n", "GPU {gpu}    {busy}   {mhz}\n", ""),
    "/metrics": ("", "DCGM_FI_DEV_GPU_UTIL{{" + LABELS + "}} {busy}\n", ""),
    "Prometheus's JSON": ('[{"metric":{"UUID":"a"},"values":[', '[{n},"{busy}"],', '[0,"0"]]}]'),
    "Grafana's CSV": ('"Series","Time","Value"\n', '"GPU {gpu}",{time}000,{busy}\n', ""),
    "requests": ("time_s\n", "{time}.{gpu}\n", ""),
}
HOSTILE = {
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
    "GPUs in /metrics": ("", 'DCGM_FI_DEV_GPU_UTIL{{gpu="{n}"}} 5\n', ""),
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


def diagnose(path: Path) -> object:
    return verdicts.diagnose(formats.read(path), None)


def replay(path: Path) -> object:
    return demand.read(path, 15)


def measure(read: Callable[[Path], object], path: Path, *, refused: bool) -> tuple[float, float]:
    """Return the CPU seconds and the peak MB."""
    if not (child := os.fork()):
        try:
            read(path)
        except InputError:
            os._exit(2)
        os._exit(0)
    _, status, usage = os.wait4(child, 0)
    assert os.waitstatus_to_exitcode(status) == 2 * refused
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "recording")
        for name, parts in FORMATS.items():
            found = []
            for size in (USUAL, 10 * USUAL):
                write(path, parts, size)
                found += measure(replay if name == "requests" else diagnose, path, refused=False)
            usual_s, usual_mb, large_s, large_mb = found
            print(
                f"{name}: {usual_s:.2f} s and {usual_mb:.0f} MB; at ten times the size, "
                f"{large_s / usual_s:.1f}x the CPU time and {large_mb / usual_mb:.1f}x the memory",
                flush=True,
            )
        for name, parts in HOSTILE.items():
            write(path, parts, 10 * USUAL)
            cpu_s, peak_mb = measure(diagnose, path, refused=True)
            print(f"{name}: refused after {cpu_s:.2f} s of CPU, at {peak_mb:.0f} MB", flush=True)
