"""The sampler and the self-test on NVIDIA's own driver. They need an unused GPU, and PyTorch.

The pod is a stand-in: a real process, named in a temporary root.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from nodetune.node.gpu.diagnosis.diagnosing import diagnose, mean
from nodetune.node.gpu.health import faults
from nodetune.node.gpu.health.examination import examine
from nodetune.node.gpu.sampler import Sampler
from tests.stand_ins import checkpoints
from tests.stand_ins.nvml import StandInGpus

pytestmark = pytest.mark.skipif(
    not (shutil.which("nvidia-smi") and importlib.util.find_spec("torch")),
    reason="needs an NVIDIA GPU and PyTorch",
)
SECONDS = 15
WORKLOAD = """
import time, torch
square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
large = torch.zeros(1 << 30, device="cuda", dtype=torch.uint8)
other, pinned = large.clone(), torch.zeros(1 << 30, dtype=torch.uint8).pin_memory()
def step():
    {step}
    torch.cuda.synchronize()
step()
print(flush=True)
while True:
    step()
"""
PYTORCHS_COPIES = """
import json, os, statistics, sys, torch
os.sched_setaffinity(0, [int(sys.argv[1])])
size = 256 << 20
host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
one, other = (torch.zeros(size, dtype=torch.uint8, device="cuda") for _ in range(2))
def gb_s(target, source, passes=1):
    rates = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        target.copy_(source, non_blocking=True)
        start.record()
        for _ in range(10):
            target.copy_(source, non_blocking=True)
        end.record()
        end.synchronize()
        rates.append(10 * passes * size / start.elapsed_time(end) / 1e6)
    return statistics.median(rates)
print(json.dumps({
    "to_gpu_gb_s": gb_s(one, host),
    "from_gpu_gb_s": gb_s(host, one),
    "within_gpu_gb_s": gb_s(other, one, passes=2),
}))
"""


def nvidia_smi(field):
    query = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(query, text=True).strip()


def self_test(nodetune, *options):
    done = nodetune("gpu", "test", "--json", *options)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return next(iter(json.loads(done.stdout)["hosts"]["local"]["gpus"].values()))["measurements"]


@pytest.mark.parametrize("run", range(10))
def test_the_self_test_passes(nodetune, run):
    assert self_test(nodetune, *(["--quick"] if run else []))["checked_gb"]


def test_its_copies_are_within_5_percent_of_pytorchs(nodetune):
    ours = self_test(nodetune, "--quick")
    command = [sys.executable, "-c", PYTORCHS_COPIES, str(ours["cpu"])]
    only_it = {**os.environ, "CUDA_VISIBLE_DEVICES": ours["uuid"]}
    theirs = json.loads(subprocess.check_output(command, env=only_it))
    print("PyTorch:", theirs)
    assert {figure: ours[figure] for figure in theirs} == pytest.approx(theirs, rel=0.05)


def test_a_working_gpu_has_no_fault_and_agrees_with_nvidia_smi():
    report = examine()
    print(report)
    gpu = report.gpus[0]
    assert (faults.faults([gpu.pci], report), gpu.errors) == ([], {})
    assert gpu.link_width == int(nvidia_smi("pcie.link.width.current"))
    counted = nvidia_smi("ecc.errors.uncorrected.volatile.total")
    assert gpu.uncorrected_errors == (int(counted) if counted.isdecimal() else None)


@pytest.mark.parametrize(
    ("verdict", "step"),
    [
        ("idle", "time.sleep(1)"),
        ("compute-bound", "[square @ square for _ in range(20)]"),
        ("memory-bound", "[other.copy_(large) for _ in range(50)]"),
        ("pcie-bound", "large.copy_(pinned, non_blocking=True)"),
        ("cpu-bound", "sum(range(1_000_000)); square @ square"),
    ],
)
def test_a_real_workload_gets_its_verdict(tmp_path, verdict, step):
    command = [sys.executable, "-c", WORKLOAD.format(step=step)]
    pods, sampler = StandInGpus(tmp_path), Sampler(None, str(tmp_path))
    pods.library.unlink()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as workload:
        try:
            assert workload.stdout.readline()
            uid = pods.run_pod("trainer", threads=[workload.pid])
            pods.write(checkpoints.DEVICES[1:], checkpoints.devices({uid: [nvidia_smi("uuid")]}))
            time.sleep(2)
            for _ in range(SECONDS):
                sampler.tick()
            gpu, used_mib = sampler.gpus(SECONDS)[0], int(nvidia_smi("memory.used"))
        finally:
            workload.kill()
            sampler.close()
    columns = ("gpu_busy", "dram_busy", "pcie_busy", "cpu_busy", "clock_limited", "sm_clock_mhz")
    columns += ("gpu_peak", "memory_busy", "encoder_busy", "power_limit_w", "lost")
    print(gpu.name, json.dumps({column: mean(gpu.samples, column) for column in columns}))
    assert [pod.name for pod in gpu.pods] == ["trainer"]
    assert gpu.samples[-1].memory_used_mib == pytest.approx(used_mib, rel=0.05)
    assert diagnose(gpu.samples).verdict == verdict
