"""Reads NVML for one GPU during its test: who else uses it, its clocks, and its Xid events."""

from __future__ import annotations

import time
from typing import Any

import pynvml

from nodetune.node.gpu import nvml
from nodetune.node.gpu.health import nvml_health
from nodetune.node.gpu.selftest.results import BUSY, FAIL, UNKNOWN, NotPassed

# Utilization is that of the last second at most, so work that has just ended still shows.
_LOOKS_AT_UTILIZATION, _BETWEEN_LOOKS_S = 4, 0.5
_MOST_EVENTS_AT_ONCE = 1000


class GpuWatch:
    def __init__(self, root: str, index: int) -> None:
        """Start NVML. This may change the root of the process, so nothing can be imported later."""
        devices = nvml.open_devices(root, only=index)
        if not devices:
            raise NotPassed(FAIL, "NVML no longer sees it", "look for Xid errors in `dmesg`")
        [self.device] = devices
        self._events: object = None
        self.xids: list[int] | None = None  # None: the driver reports no events

    def health(self) -> dict[str, Any]:
        return nvml_health.read(self.device)

    def sample(self) -> dict[str, Any]:
        return self.device.read(may_block=False, with_processes=False)

    def require_idle(self) -> None:
        """In a container NVML may hide other people's processes, but not their work."""
        for _ in range(_LOOKS_AT_UTILIZATION):
            self.require_no_other_context(own=0)
            if not (percent := self.sample()["gpu_busy"]):
                return
            time.sleep(_BETWEEN_LOOKS_S)
        raise NotPassed(BUSY, f"it is {percent}% busy, with a process that cannot be seen")

    def require_no_other_context(self, own: int) -> None:
        """Processes are counted, since NVML's ids may be those of another namespace."""
        try:
            found = pynvml.nvmlDeviceGetComputeRunningProcesses(self.device.handle)
        except pynvml.NVMLError as error:
            verdict = FAIL if error.value in nvml.LOST else UNKNOWN
            raise NotPassed(verdict, f"NVML does not say who uses it ({error})") from None
        if own and len(found) > own:
            raise NotPassed(BUSY, "another process began to use it, so its test was ended")
        if len(found) > own:
            pids = ", ".join(str(process.pid) for process in found)
            raise NotPassed(BUSY, f"it has a compute context, of process {pids}")

    def follow_xids(self) -> None:
        """Unlike the kernel's log, events need no root."""
        try:
            self._events = pynvml.nvmlEventSetCreate()
            kind = pynvml.nvmlEventTypeXidCriticalError
            pynvml.nvmlDeviceRegisterEvents(self.device.handle, kind, self._events)
        except pynvml.NVMLError as error:
            if error.value not in nvml_health.UNSUPPORTED:
                raise NotPassed(UNKNOWN, f"NVML does not report its Xids ({error})") from None
        else:
            self.xids = []

    def collect_xids(self) -> None:
        for _ in range(_MOST_EVENTS_AT_ONCE if self.xids is not None else 0):
            try:
                code = pynvml.nvmlEventSetWait_v2(self._events, 0).eventData
            except pynvml.NVMLError:  # there is none, or the GPU is lost, which its health shows
                return
            self.xids = sorted({*(self.xids or []), code})
