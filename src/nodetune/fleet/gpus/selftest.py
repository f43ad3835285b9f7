"""Runs the GPU test on this machine or on hosts, and reads the results that it saved."""

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodetune.files.resources import PACKAGE
from nodetune.files.saved_output import saved_json
from nodetune.fleet.gpus import speeds
from nodetune.model.errors import InputError, NodetuneError
from nodetune.node import wire
from nodetune.node.gpu.selftest import node_run
from nodetune.node.gpu.selftest.node_run import Request
from nodetune.node.gpu.selftest.results import BUSY, FAIL, PASS, UNKNOWN, GpuResult

if TYPE_CHECKING:
    from nodetune.fleet.hosts import Fleet

STRESS_S, QUICK_STRESS_S = 10, 1
_LAUNCH_S, _QUICK_LAUNCH_S = 1.0, 0.2
# Without persistence mode, the driver takes seconds to wake each GPU.
_MOST_PATIENCE_S = 60


@dataclass
class HostGpus:
    gpus: list[GpuResult] = field(default_factory=list)
    error: str | None = None

    @property
    def passed(self) -> bool:
        return not self.error and all(gpu.verdict == PASS for gpu in self.gpus)

    def as_json(self) -> dict[str, Any]:
        gpus = {
            gpu.measurements.uuid: {**vars(gpu), "measurements": vars(gpu.measurements)}
            for gpu in self.gpus
        }
        return {"gpus": gpus, "error": self.error}


def kernels() -> str:
    return (PACKAGE / "node/gpu/selftest/kernels.ptx").read_text(encoding="ascii")


def request(
    *, quick: bool = False, seconds: int | None = None, timeout_s: float = _MOST_PATIENCE_S
) -> Request:
    launch_s, stress_s = (_QUICK_LAUNCH_S, QUICK_STRESS_S) if quick else (_LAUNCH_S, STRESS_S)
    return Request(kernels(), launch_s, seconds or stress_s, min(timeout_s, _MOST_PATIENCE_S))


def run(asked: Request, fleet: "Fleet | None", baseline: list[GpuResult]) -> dict[str, HostGpus]:
    """Test every host's GPUs, or with no fleet this machine's, and judge their speeds together."""
    found: dict[str, list[GpuResult] | NodetuneError]
    if fleet:
        found = fleet.each(lambda remote: remote.call(node_run.run, asked))
    else:
        try:
            found = {"local": node_run.run(asked)}
        except NodetuneError as error:
            found = {"local": error}
    hosts = {}
    for name, gpus in found.items():
        if isinstance(gpus, NodetuneError):
            hosts[name] = HostGpus(error=str(gpus))
        else:
            hosts[name] = HostGpus(gpus, None if gpus else "its NVIDIA driver has no GPU")
    speeds.judge([host.gpus for host in hosts.values()], baseline)
    return hosts


def read_saved(path: Path) -> dict[str, HostGpus]:
    """Read the output of `gpu test --json`."""
    hosts = {}
    with saved_json(path, "gpu test", "results of GPUs") as saved:
        for name, host in saved["hosts"].items():
            hosts[name] = HostGpus(gpus_in(host["gpus"]), wire.decode(str | None, host["error"]))
    return hosts


def gpus_in(saved: dict[str, Any]) -> list[GpuResult]:
    """Read one host's `gpus`. Raises ValueError for what the test cannot have written."""
    gpus: list[GpuResult] = wire.decode(list[GpuResult], list(saved.values()))
    if any(gpu.verdict not in (PASS, FAIL, BUSY, UNKNOWN) for gpu in gpus):
        raise ValueError("a verdict is none of ours")
    for gpu, figure in itertools.product(gpus, speeds.SPEEDS):
        if not 0 <= (getattr(gpu.measurements, figure) or 0) < math.inf:
            raise ValueError("a speed is no measurement")
    return gpus


def read_baseline(path: Path) -> list[GpuResult]:
    """Return the GPUs that passed. Another's speeds are nothing to aim for."""
    hosts = read_saved(path).values()
    if passed := [gpu for host in hosts for gpu in host.gpus if gpu.verdict == PASS]:
        return passed
    raise InputError(f"{path} has no GPU that passed", hint="save a baseline from healthy GPUs")
