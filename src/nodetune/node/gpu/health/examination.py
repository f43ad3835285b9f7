"""Gathers what the GPU health checks judge: NVML's readings, the slots and the kernel's log."""

from __future__ import annotations

import glob
import os
from typing import Any

from nodetune.node.function import node_function
from nodetune.node.gpu.health import kernel_log
from nodetune.node.gpu.health.readings import GpuHealth, HealthReport
from nodetune.node.gpu.nvml_process import START_TIMEOUT_S, NvmlProcess
from nodetune.node.linux import files


@node_function()
def examine(root: str = "") -> HealthReport:
    """Read every GPU's health. NVML is opened afresh, and closed again."""
    from nodetune.node.gpu.health import (
        nvml_health,  # it loads pynvml, which the controller can spare
    )

    nvml = NvmlProcess(root, health_of=nvml_health.read)
    try:
        nvml.wait_for_devices(START_TIMEOUT_S)
    finally:
        nvml.end()
    gpus = [with_slot(device["health"], root) for device in nvml.devices or []]
    xids, log_gap = kernel_log.xids(root)
    return HealthReport(gpus, nvml.problem, xids, log_gap, has_nvswitch(root))


def with_slot(health: dict[str, Any], root: str) -> GpuHealth:
    """Complete what `nvml_health` read."""
    return GpuHealth(**health, slot_width=_slot_width(root, health["pci"]))


def has_nvswitch(root: str) -> bool:
    return bool(glob.glob(f"{root}/sys/bus/pci/drivers/nvidia-nvswitch/*:*"))


def _slot_width(root: str, address: str | None) -> int | None:
    """Return the lanes of the port above a device. A VM's GPU often has no such port."""
    port = os.path.dirname(os.path.realpath(f"{root}/sys/bus/pci/devices/{address}"))
    lanes = files.read(f"{port}/max_link_width").strip()
    # 0 and 255 are the kernel's words for reserved and unknown.
    return int(lanes) if lanes.isdecimal() and 0 < int(lanes) <= 32 else None
