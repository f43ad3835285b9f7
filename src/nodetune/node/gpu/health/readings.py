"""What a node's driver and kernel say of the health of its GPUs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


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
    nvlinks: list[bool | None] = field(default_factory=list)  # by number, whether each is up
    nvlinks_are_direct: bool | None = None  # those that are up lead to GPUs, not to a switch
    in_mig_mode: bool | None = None
    errors: dict[str, str] = field(default_factory=dict)  # by reading

    @property
    def nvlinks_up(self) -> list[int]:
        return [link for link, is_up in enumerate(self.nvlinks) if is_up]

    @property
    def nvlinks_down(self) -> list[int]:
        return [link for link, is_up in enumerate(self.nvlinks) if is_up is False]

    def __str__(self) -> str:
        return f"GPU {self.pci or self.uuid}"


class Xid(NamedTuple):
    pci: str
    code: int
    text: str


@dataclass(frozen=True)
class HealthReport:
    gpus: list[GpuHealth]
    problem: str | None  # why NVML gave nothing
    xids: list[Xid]
    log_gap: str | None  # why Xids may be missing
    has_nvswitch: bool
