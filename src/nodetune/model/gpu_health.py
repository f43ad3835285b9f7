"""What a node's driver and kernel say of the health of its GPUs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class GpuHealth:
    """A reading is None where the GPU lacks the feature, unless `errors` says why it failed."""

    uuid: str
    pci: str | None = None
    name: str | None = None
    lost: bool = False
    needs_recovery: bool | None = None
    in_a_vm: bool | None = None
    link_width: int | None = None
    max_link_width: int | None = None
    slot_width: int | None = None
    clock_reasons: list[str] | None = None
    uncorrected_errors: int | None = None  # since the driver was loaded
    sram_worn_out: bool | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retirement_pending: bool | None = None
    retired_pages: int | None = None
    errors: dict[str, str] = field(default_factory=dict)  # by reading

    def __str__(self) -> str:
        return f"GPU {self.pci or self.uuid}"


class Xid(NamedTuple):
    pci: str
    code: int
    text: str


class HealthReport(NamedTuple):
    gpus: list[GpuHealth]
    problem: str | None  # why NVML gave nothing
    xids: list[Xid]
    log_gap: str | None  # why Xids may be missing

    @classmethod
    def read(cls, raw: dict[str, Any]) -> HealthReport:
        gpus = [GpuHealth(**gpu) for gpu in raw["gpus"]]
        return cls(gpus, raw["problem"], [Xid(*xid) for xid in raw["xids"]], raw["log_gap"])
