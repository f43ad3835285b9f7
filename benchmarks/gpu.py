"""Everything that needs a real GPU: the tests, the commands, and the trainer among neighbours.

Run it as root, with PyTorch and torchvision, on a machine whose GPUs nobody uses. It tunes nothing.
Give the names of parts to run only those. A part that fails does not stop the next.
"""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
TRAINER = [sys.executable, str(CHECKOUT / "benchmarks/resnet.py")]
NODETUNE = [sys.executable, "-m", "nodetune.cli"]
# The driver's utilization is that of the last second at most, so windows must be longer.
METRICS = {r"([\d.]+) images/s": 1, r"GPU (\d+)% busy": 4}
ROUNDS = 6


def succeeds(*command: str) -> bool:
    print("$", *command, flush=True)
    return subprocess.call(command, cwd=CHECKOUT) == 0


def tests() -> bool:
    """The self-test ten times, its copies against PyTorch's, and the sampler's verdicts."""
    if not succeeds(sys.executable, "-c", "import torch; torch.zeros(1).cuda()"):
        return False  # the tests would skip
    return succeeds(sys.executable, "-m", "pytest", "-rA", "tests/node/gpu/test_real_gpu.py")


def commands() -> bool:
    started = time.monotonic()
    passed = [succeeds(*NODETUNE, "gpu", "test")]
    print(f"It took {time.monotonic() - started:.0f} s.")
    with subprocess.Popen(TRAINER, stdout=subprocess.DEVNULL) as trainer:
        try:
            passed.append(succeeds(*NODETUNE, "gpu", "diagnose", "@local", "--window=40"))
            passed.append(succeeds(*NODETUNE, "gpu", "top", "@local", "--once"))
        finally:
            trainer.terminate()
    return verified() and all(passed)


def verified() -> bool:
    """An untuned machine fails the checks of its tuning, so only those of its GPUs count."""
    command = [*NODETUNE, "verify", "@local", "--quick", "--json"]
    [host] = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["hosts"].values()
    of_gpus = [c for c in host["checks"] if c["id"].startswith(("gpus_", "every_pci_gpu"))]
    for check in of_gpus or host["checks"]:
        print(check["status"], check["id"], check["detail"])
    statuses = {check["status"] for check in of_gpus}
    return "pass" in statuses and "fail" not in statuses


def trainer() -> bool:
    """ResNet-18's throughput, and then its GPU's use, among 16 neighbours."""
    bench = [*NODETUNE, "bench", f"--command={shlex.join(TRAINER)}", f"--rounds={ROUNDS}"]
    arms = ["--arm=stock", "--arm=tiers", "--cpus=4"]
    runs = [[f"--metric={metric}", f"--window={seconds}"] for metric, seconds in METRICS.items()]
    passed = [succeeds(*bench, *arms, *options) for options in runs]
    return all(passed)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tests, commands, trainer)}
    failed = [name for name in sys.argv[1:] or parts if not parts[name]()]
    sys.exit(f"These parts failed: {', '.join(failed)}" if failed else 0)
