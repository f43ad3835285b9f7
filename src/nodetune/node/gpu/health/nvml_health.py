"""Asks NVML for a GPU's health, and keeps a failed call apart from an unsupported one."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import pynvml

from nodetune.node.gpu.nvml import LOST, NvmlDevice

UNSUPPORTED = {pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND}
_GUEST_MODES = (
    pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH,
    pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
)


def read(device: NvmlDevice) -> dict[str, Any]:
    """Return the fields of a GpuHealth."""
    sample = device.read(may_block=False, with_processes=False)
    health = {key: device.about[key] for key in ("uuid", "pci", "name", "max_link_width")}
    health |= {key: sample.get(key) for key in ("link_width", "clock_reasons")}
    health |= {"lost": bool(sample.get("lost")), "errors": {}}
    for name, reading in _READINGS.items():
        try:
            health[name] = reading(device.handle)
        except pynvml.NVMLError as error:
            health["lost"] |= error.value in LOST
            if error.value not in UNSUPPORTED:
                health["errors"][name] = str(error)
    return health


def _needs_recovery(handle: object) -> bool | None:
    fields = [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]
    [action] = pynvml.nvmlDeviceGetFieldValues(handle, fields)
    return None if action.nvmlReturn else bool(action.value.uiVal)


def _sram_worn_out(handle: object) -> bool:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    pynvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.byref(status))
    return bool(status.bThresholdExceeded)


def _retired_pages(handle: object) -> int:
    causes = range(pynvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
    return sum(len(pynvml.nvmlDeviceGetRetiredPages(handle, cause)) for cause in causes)


def _nvlinks(handle: object) -> list[bool | None]:
    """Return whether each link is up, by its number. One that the GPU lacks is None."""
    states: list[bool | None] = []
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        try:
            states.append(bool(pynvml.nvmlDeviceGetNvLinkState(handle, link)))
        except pynvml.NVMLError as error:
            if error.value not in (*UNSUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT):
                raise
            states.append(None)
    return states


def _nvlinks_are_direct(handle: object) -> bool:
    up = [link for link, is_up in enumerate(_nvlinks(handle)) if is_up]
    ends = {pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link) for link in up}
    return ends == {pynvml.NVML_NVLINK_DEVICE_TYPE_GPU}


_READINGS: dict[str, Callable[[object], object]] = {
    "needs_recovery": _needs_recovery,
    "in_a_vm": lambda handle: pynvml.nvmlDeviceGetVirtualizationMode(handle) in _GUEST_MODES,
    "uncorrected_errors": lambda handle: pynvml.nvmlDeviceGetTotalEccErrors(
        handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    ),
    "sram_worn_out": _sram_worn_out,
    "remap_pending": lambda handle: bool(pynvml.nvmlDeviceGetRemappedRows(handle)[2]),
    "remap_failed": lambda handle: bool(pynvml.nvmlDeviceGetRemappedRows(handle)[3]),
    "retirement_pending": lambda handle: bool(
        pynvml.nvmlDeviceGetRetiredPagesPendingStatus(handle)
    ),
    "retired_pages": _retired_pages,
    "nvlinks": _nvlinks,
    "nvlinks_are_direct": _nvlinks_are_direct,
    "in_mig_mode": lambda handle: bool(pynvml.nvmlDeviceGetMigMode(handle)[0]),
}
