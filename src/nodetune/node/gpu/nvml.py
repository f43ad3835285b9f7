"""Every call into NVML. Any one of them can fail while the others work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pynvml

from nodetune.model.errors import NodetuneError
from nodetune.model.gpu import CLOCK_REASONS, MIB_S_OF_A_LANE, SLOW_CLOCK
from nodetune.node.gpu import driver_root

_MIB = 1 << 20
# Settings, which count as limits only where they hold the clock well under its highest.
_USUAL_REASONS = {"power-cap", "application-clocks"}
LOST = {pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED}
_PCIE_COUNTERS = {"tx": pynvml.NVML_PCIE_UTIL_TX_BYTES, "rx": pynvml.NVML_PCIE_UTIL_RX_BYTES}
_GPM_METRICS = {
    "sm_busy": pynvml.NVML_GPM_METRIC_SM_UTIL,
    "dram_busy": pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
    "pcie_tx_mib_s": pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC,
    "pcie_rx_mib_s": pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC,
}


def open_devices(root: str, only: int | None = None) -> list[NvmlDevice]:
    """Start NVML, and return every GPU or the one with this index.

    This may change the root of the process, so nothing can be imported later.
    """
    causes = [*driver_root.load(root, "libnvidia-ml.so.1"), *driver_root.enter(root)]
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise NodetuneError(f"NVML does not start ({'; '.join([str(error), *causes])})") from None
    indexes = range(count) if only is None else [only]
    handles = {index: _call(pynvml.nvmlDeviceGetHandleByIndex, index) for index in indexes}
    devices = [NvmlDevice(index, handle) for index, handle in handles.items() if handle is not None]
    # A lost GPU may still get a handle, and then not say which one it is.
    return [device for device in devices if device.about["uuid"]]


class NvmlDevice:
    def __init__(self, index: int, handle: object) -> None:
        self.handle = handle
        self._returned: set[int] = set()  # NVML's return codes, since the last sample
        pci, memory = self._get("PciInfo"), self._get("MemoryInfo")
        address = pci and sysfs_address(pci.busId)
        self.about = {
            "uuid": self._text("UUID") or address,
            "index": index,
            "pci": address,
            "name": self._text("Name"),
            "memory_total_mib": memory and memory.total // _MIB,
            "max_link_width": self._get("MaxPcieLinkWidth"),
        }
        minor = self._get("MinorNumber")
        # The ways in which a container's specification can name it.
        self.aliases = [self.about["uuid"], str(index), f"/dev/nvidia{minor}", *self._mig_uuids()]
        self._top_clock = self._get("MaxClockInfo", pynvml.NVML_CLOCK_SM)
        self.top_generation = self._get("MaxPcieLinkGeneration")
        self._default_limit = self._get("PowerManagementDefaultLimit")
        self._peak_seen_us = 0
        self._peak()  # the driver's buffer reaches back to before we began
        support = _call(pynvml.nvmlGpmQueryDeviceSupport, handle)
        supported = support and support.isSupportedDevice
        self._gpm = [_call(pynvml.nvmlGpmSampleAlloc) for _ in range(2 if supported else 0)]
        self._gpm_primed = False
        self._gpm_query = pynvml.c_nvmlGpmMetricsGet_t()

    def read(self, *, may_block: bool, with_processes: bool) -> dict[str, Any]:
        """Return a sample's columns. Without GPM, each read of PCIe traffic blocks for 20 ms."""
        self._returned.clear()
        rates, memory = self._get("UtilizationRates"), self._get("MemoryInfo")
        power, limit = self._get("PowerUsage"), self._get("EnforcedPowerLimit")
        encoder, decoder = self._get("EncoderUtilization"), self._get("DecoderUtilization")
        row = {
            "gpu_busy": rates and rates.gpu,
            "gpu_peak": self._peak(),
            "memory_busy": rates and rates.memory,
            "encoder_busy": encoder and encoder[0],
            "decoder_busy": decoder and decoder[0],
            "memory_used_mib": memory and memory.used // _MIB,
            "power_w": None if power is None else power / 1000,
            "power_limit_w": limit and limit / 1000,
            "link_generation": self._get("CurrPcieLinkGeneration"),
            "link_width": self._get("CurrPcieLinkWidth"),
            **self._clocks(limit),
            **self._activity(),
        }
        if may_block and "pcie_rx_mib_s" not in row:
            for way, counter in _PCIE_COUNTERS.items():
                kib_s = self._get("PcieThroughput", counter)
                row[f"pcie_{way}_mib_s"] = None if kib_s is None else round(kib_s / 1024, 1)
        row["pcie_busy"] = self._link_use(row)
        if with_processes and (processes := self._get("ComputeRunningProcesses")) is not None:
            row["processes"] = [(p.pid, (p.usedGpuMemory or 0) // _MIB) for p in processes]
        if self._returned & {pynvml.NVML_SUCCESS, *LOST}:
            row["lost"] = bool(self._returned & LOST)
        return row

    def _peak(self) -> int | None:
        """Return the highest of the driver's utilization samples since the previous call."""
        _, samples = self._get(
            "Samples", pynvml.NVML_GPU_UTILIZATION_SAMPLES, self._peak_seen_us
        ) or (None, [])
        new = [sample for sample in samples if sample.timeStamp > self._peak_seen_us]
        self._peak_seen_us = max((sample.timeStamp for sample in new), default=self._peak_seen_us)
        return max((sample.sampleValue.uiVal for sample in new), default=None)

    def _clocks(self, power_limit: int | None) -> dict[str, Any]:
        clock = self._get("ClockInfo", pynvml.NVML_CLOCK_SM)
        bits = self._get("CurrentClocksEventReasons")
        if bits is None:  # its name before driver 535
            bits = self._get("CurrentClocksThrottleReasons")
        if bits is None:
            return {"sm_clock_mhz": clock}
        reasons = [name for name, bit in CLOCK_REASONS.items() if bits & bit]
        limits = set(reasons)
        # At the cap that it was built for, a healthy T4 or L4 runs at half of its highest clock.
        if power_limit and self._default_limit and power_limit >= self._default_limit:
            limits.discard("power-cap")
        limited: bool | None = bool(limits)
        if limits and limits <= _USUAL_REASONS:
            limited = clock < SLOW_CLOCK * self._top_clock if clock and self._top_clock else None
        percent = None if limited is None else 100 * limited
        return {"sm_clock_mhz": clock, "clock_reasons": reasons, "clock_limited": percent}

    def _activity(self) -> dict[str, float]:
        """Return GPM's rates since the previous call."""
        if not self._gpm or None in self._gpm:
            return {}
        self._gpm.reverse()
        primed, query = self._gpm_primed, self._gpm_query
        self._gpm_primed = _call(pynvml.nvmlGpmSampleGet, self.handle, self._gpm[1]) is not None
        if not (primed and self._gpm_primed):
            return {}
        query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_GPM_METRICS)
        query.sample1, query.sample2 = self._gpm
        metrics = query.metrics[: len(_GPM_METRICS)]
        for metric, number in zip(metrics, _GPM_METRICS.values()):
            metric.metricId = number
        if _call(pynvml.nvmlGpmMetricsGet, query) is None:
            return {}
        values = {name: m.value for name, m in zip(_GPM_METRICS, metrics) if not m.nvmlReturn}
        return {name: round(value, 1) for name, value in values.items() if value >= 0}  # not NaN

    def _link_use(self, row: dict[str, Any]) -> float | None:
        traffic = [row.get("pcie_tx_mib_s"), row.get("pcie_rx_mib_s")]
        # An idle GPU has slowed its link, perhaps only since the traffic passed.
        generation = row["link_generation"] if row["gpu_busy"] else self.top_generation
        if None in traffic or not row["link_width"] or generation not in MIB_S_OF_A_LANE:
            return None
        capacity = MIB_S_OF_A_LANE[generation] * row["link_width"]
        return float(min(100, round(100 * max(filter(None, traffic), default=0) / capacity, 1)))

    def _mig_uuids(self) -> list[str]:
        count = self._get("MaxMigDeviceCount") or 0
        parts = (self._get("MigDeviceHandleByIndex", number) for number in range(count))
        uuids = (_call(pynvml.nvmlDeviceGetUUID, part) for part in parts if part is not None)
        return list(filter(None, uuids))

    def _text(self, what: str) -> str | None:
        try:
            return self._get(what) or None
        except UnicodeDecodeError as error:
            return error.object.decode(errors="replace")

    def _get(self, what: str, *arguments: object) -> Any:
        try:
            value = getattr(pynvml, f"nvmlDeviceGet{what}")(self.handle, *arguments)
        except pynvml.NVMLError as error:
            self._returned.add(error.value)
            return None
        self._returned.add(pynvml.NVML_SUCCESS)
        return value


def sysfs_address(bus_id: str) -> str:
    domain, _, rest = bus_id.lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}"


def _call(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None
