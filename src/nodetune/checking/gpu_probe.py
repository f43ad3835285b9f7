"""What the fixture `gpu_probe` gives a check."""

import copy
from dataclasses import asdict
from functools import cached_property

from nodetune.checking import probe_calls
from nodetune.checking.context import VerifyContext
from nodetune.fleet.gpus import selftest, speeds
from nodetune.node.bench.launch_probe import LaunchProbe
from nodetune.node.gpu.selftest.results import BUSY, GpuMeasurements, GpuResult


class GpuProbe:
    """Each part is measured when a check first asks for it, once for each host."""

    def __init__(self, context: VerifyContext) -> None:
        self._context = context

    @cached_property
    def results(self) -> list[GpuResult]:
        """The verdict of `gpu test` on each GPU, busy ones included."""
        found = self._context.call_once(probe_calls.gpu_test(), "the GPU test could not run: ")
        found = copy.deepcopy(found)  # each check judges the same answer afresh
        speeds.judge([found])
        self._context.measurements["gpus"] = selftest.HostGpus(found).as_json()["gpus"]
        return found

    @property
    def gpus(self) -> list[GpuMeasurements]:
        """The figures of each GPU that is not busy."""
        return [gpu.measurements for gpu in self.results if gpu.verdict != BUSY]

    @cached_property
    def launches(self) -> LaunchProbe | None:
        """The launch probe's figures, or None where no GPU is free."""
        context = self._context
        call = probe_calls.launches(context.node, context.plan, context.audit["tier_mode"])
        if found := context.call_once(call, "the launch probe could not run: "):
            context.measurements["launches"] = asdict(found)
        return found
