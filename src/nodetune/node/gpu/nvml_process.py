"""Runs NVML in a child process, so that a hang is harmless and ending it frees the driver."""

from __future__ import annotations

import contextlib
import json
import os
import select
import time
from collections.abc import Callable
from typing import Any

from nodetune.model.errors import NodetuneError
from nodetune.node.linux import children

# Without persistence mode, the driver takes seconds to wake each GPU.
START_TIMEOUT_S, READ_TIMEOUT_S = 60.0, 15.0
_WITH_PROCESSES, _WITHOUT = b"p", b"-"
_Reading = Callable[[Any], Any]


class NvmlProcess:
    def __init__(self, root: str = "", *, health_of: _Reading | None = None) -> None:
        """`health_of` is called in the child, once for each device."""
        self.problem: str | None = None
        self.devices: list[dict[str, Any]] | None = None
        self._buffer, self._asked = b"", False
        self._deadline = time.monotonic() + START_TIMEOUT_S
        (self._answers, answers), (requests, self._requests) = os.pipe(), os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _serve(root, requests, answers, health_of)
            finally:
                os._exit(0)
        os.close(answers)
        os.close(requests)

    def wait_for_devices(self, seconds: float) -> None:
        if self.devices is None and (started := self._answer(time.monotonic() + seconds)):
            self.problem, self.devices = started.get("problem"), started.get("devices")

    def read(self, seconds: float, *, with_processes: bool = False) -> list[dict[str, Any]] | None:
        """Return a row for each device, or None if the driver has not answered in time."""
        until = time.monotonic() + seconds
        self.wait_for_devices(seconds)
        if self.devices is None or self.problem:
            return None
        if not self._asked:
            self._asked, self._deadline = True, time.monotonic() + READ_TIMEOUT_S
            with contextlib.suppress(OSError):  # it has ended, which the answer shows
                os.write(self._requests, _WITH_PROCESSES if with_processes else _WITHOUT)
        answer = self._answer(until)
        self._asked = answer is None
        return answer and answer["rows"]  # type: ignore[return-value]

    def end(self) -> bool:
        """Kill the child, and return whether it is gone. It may be stuck in the kernel."""
        if self._requests >= 0:
            os.close(self._answers)
            os.close(self._requests)
            self._requests = -1
        return children.kill(self._pid, patience_s=0.2)

    def _answer(self, until: float) -> dict[str, Any] | None:
        while b"\n" not in self._buffer and not self.problem:
            if not select.select([self._answers], [], [], max(0, until - time.monotonic()))[0]:
                if time.monotonic() > self._deadline:
                    self.problem = "the driver does not answer"
                return None
            chunk = os.read(self._answers, 1 << 16)
            self._buffer += chunk
            self.problem = None if chunk else "the process that reads NVML has crashed"
        line, _, self._buffer = self._buffer.partition(b"\n")
        return None if self.problem else dict(json.loads(line))


def _serve(root: str, requests: int, answers: int, health_of: _Reading | None) -> None:
    children.close_all_but(requests, answers)
    from nodetune.node.gpu import nvml

    with open(answers, "w", buffering=1) as pipe:
        try:
            devices = nvml.open_devices(root)
        except NodetuneError as error:
            print(json.dumps({"problem": str(error)}), file=pipe)
            return
        listed = [
            {"about": d.about, "aliases": d.aliases, "health": health_of and health_of(d)}
            for d in devices
        ]
        print(json.dumps({"devices": listed}), file=pipe)
        turn = 0
        while request := os.read(requests, 1):
            rows = [
                device.read(
                    may_block=index == turn % len(devices),
                    with_processes=request == _WITH_PROCESSES,
                )
                for index, device in enumerate(devices)
            ]
            turn += 1
            print(json.dumps({"rows": rows}), file=pipe)
