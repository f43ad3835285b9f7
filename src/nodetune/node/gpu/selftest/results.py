"""What the test finds for each GPU. A figure that was not measured is None."""

from __future__ import annotations

from dataclasses import dataclass, field

from nodetune.model.errors import NodetuneError

PASS, FAIL, BUSY, UNKNOWN = "pass", "fail", "busy", "unknown"


class NotPassed(NodetuneError):
    """The test of a GPU cannot go on."""

    def __init__(self, verdict: str, cause: str, hint: str = "") -> None:
        super().__init__(cause, hint)
        self.verdict = verdict


@dataclass
class GpuMeasurements:
    """Baselines store these, so each keeps its name and its meaning."""

    uuid: str
    index: int | None = None
    pci: str | None = None
    name: str | None = None
    cpu: int | None = None  # from which kernels were launched
    cpu_is_near: bool | None = None
    launch_p50_us: float | None = None
    launch_p99_us: float | None = None
    launch_p999_us: float | None = None
    feed_percent: float | None = None
    to_gpu_gb_s: float | None = None
    from_gpu_gb_s: float | None = None
    far_to_gpu_gb_s: float | None = None
    far_from_gpu_gb_s: float | None = None
    within_gpu_gb_s: float | None = None  # read and written bytes both count
    to_peers_gb_s: dict[str, float] = field(default_factory=dict)  # by UUID
    to_fastest_peer_gb_s: float | None = None  # only if every GPU of the node took part
    compute_gop_s: float | None = None  # of multiply-adds
    link_limit_gb_s: float | None = None
    memory_limit_gb_s: float | None = None
    top_link_generation: int | None = None  # of this GPU in this machine
    link_generation: int | None = None  # during the copies
    link_width: int | None = None
    checked_gb: float | None = None  # of memory that was written and read back, over all rounds
    lowest_clock_mhz: float | None = None
    clock_reasons: list[str] = field(default_factory=list)
    xids: list[int] | None = None
    nvlinks_up: int | None = None


@dataclass
class GpuResult:
    measurements: GpuMeasurements
    verdict: str = PASS
    reasons: list[str] = field(default_factory=list)
    slow: list[str] = field(default_factory=list)  # the figures that failed it

    def add(self, verdict: str, reason: str) -> None:
        """Record why it does not pass. A failure outranks the other verdicts."""
        if self.verdict == PASS or verdict == FAIL:
            self.verdict = verdict
        if reason not in self.reasons:
            self.reasons.append(reason)


@dataclass(frozen=True)
class Launches:
    """How promptly one thread hands work to a GPU."""

    p50_us: float
    p99_us: float
    p999_us: float
    feed_percent: float
