"""GPUs, the pods that hold them, and their samples. None is unknown, which is never zero."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

# NVML's bits. Those for an idle GPU, sync boost and a display's clock limit no work.
CLOCK_REASONS = {
    "application-clocks": 0x2,
    "power-cap": 0x4,
    "hardware-slowdown": 0x8,
    "software-thermal": 0x20,
    "hardware-thermal": 0x40,
    "power-brake": 0x80,
}
HARDWARE_REASONS = ("hardware-slowdown", "hardware-thermal", "power-brake")
SLOW_CLOCK = 0.7  # of the highest
MIB_S_OF_A_LANE = {1: 238, 2: 477, 3: 939, 4: 1878, 5: 3756, 6: 7213}  # by PCIe generation


class Sample(NamedTuple):
    time_s: float
    # A trace's columns, in percent.
    gpu_busy: float | None = None
    dram_busy: float | None = None
    pcie_busy: float | None = None
    cpu_busy: float | None = None
    cpu_wait: float | None = None
    clock_limited: float | None = None
    # The rest of what a node reports.
    cpu_throttled: float | None = None
    cpu_cores: float | None = None
    sm_busy: float | None = None
    memory_used_mib: float | None = None
    power_w: float | None = None
    sm_clock_mhz: float | None = None
    pcie_tx_mib_s: float | None = None
    pcie_rx_mib_s: float | None = None
    link_generation: int | None = None
    link_width: int | None = None
    clock_reasons: list[str] | None = None
    memory_mib_of_pods: dict[str, float] | None = None  # by UID, on a shared GPU
    gpu_peak: float | None = None  # of the driver's own, shorter samples since the last row
    memory_busy: float | None = None  # the time in which memory was read or written; not bandwidth
    encoder_busy: float | None = None
    decoder_busy: float | None = None
    power_limit_w: float | None = None
    lost: bool | None = None  # it has fallen off the bus, or needs a reset


@dataclass(frozen=True)
class GpuPod:
    uid: str
    namespace: str
    name: str
    container: str
    tier: str | None
    since_s: float


@dataclass
class Gpu:
    uuid: str
    index: int | None = None
    pci: str | None = None
    name: str | None = None
    memory_total_mib: float | None = None
    max_link_width: int | None = None
    pods: list[GpuPod] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    may_be_held: bool = False  # by a pod whose device id matches no GPU
    processes: list[str] = field(default_factory=list)  # those that were on it, if no pod holds it

    @property
    def samples_of_its_pods(self) -> list[Sample]:
        since = min((pod.since_s for pod in self.pods), default=0)
        return [sample for sample in self.samples if sample.time_s >= since]

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "pods": [vars(pod) for pod in self.pods]}


class SamplerReport(TypedDict):
    """What the sampler serves at /samples. `read_gpus` makes values of it."""

    version: int
    now_s: float
    problem: str | None  # why NVML gives nothing
    columns: Sequence[str]  # of each sample, which differ between releases
    gpus: list[dict[str, Any]]


def read_gpus(report: SamplerReport) -> list[Gpu]:
    """Parse the GPUs in a node's report, ignoring the keys and columns of later releases."""
    known = [(at, name) for at, name in enumerate(report["columns"]) if name in Sample._fields]
    same_columns, gpus = tuple(report["columns"]) == Sample._fields, []
    for listed in report["gpus"]:
        gpu = Gpu(**_fields_of(Gpu, listed))
        gpu.pods = [GpuPod(**_fields_of(GpuPod, pod)) for pod in listed["pods"]]
        gpu.samples = [
            Sample._make(row) if same_columns else Sample(**{name: row[at] for at, name in known})
            for row in listed["samples"]
        ]
        gpus.append(gpu)
    return gpus


def _fields_of(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in kind.__dataclass_fields__}
