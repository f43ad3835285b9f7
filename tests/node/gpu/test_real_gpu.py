"""The sampler against NVIDIA's own driver. It needs a GPU that nothing else uses, and PyTorch.

The pod is a stand-in: a real process, named in a temporary root.
"""

import importlib.util
import json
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


def nvidia_smi(field):
    query = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(query, text=True).strip()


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
