"""The steps of a test. Each object here lives in a child process, which alone loads the driver."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from nodetune.model.gpu import MIB_S_OF_A_LANE
from nodetune.node.gpu import driver_root
from nodetune.node.gpu.selftest import copies, cuda, launches
from nodetune.node.gpu.selftest.cuda import Attribute
from nodetune.node.gpu.selftest.results import UNKNOWN, GpuMeasurements, Launches, NotPassed
from nodetune.node.gpu.selftest.session import Buffer, Session
from nodetune.node.gpu.selftest.stress import Stress

if TYPE_CHECKING:
    from nodetune.node.gpu.selftest.watch import GpuWatch

_MIB = 1 << 20
_IN_MIG_MODE = "it is in MIG mode, whose instances the test does not use"


@dataclass
class GpuState:
    health: dict[str, Any]  # the fields of a GpuHealth
    xids: list[int] | None


class Cpus(NamedTuple):
    """From where a GPU is tested."""

    usable: list[int]
    near: int
    is_near: bool | None  # False: none of its NUMA node is usable. None: its node is unknown
    far: int | None


class Subject:
    """One GPU. The steps go in the order below, and those that measure return all so far."""

    _watch: GpuWatch
    _session: Session
    _stress: Stress | None = None

    def __init__(self, found: GpuMeasurements, ptx: str, root: str) -> None:
        self._found, self._ptx, self._root = found, ptx, root

    def open(self) -> GpuState:
        """Start NVML, which only reads, so a GPU that is in use may have this step and `state`."""
        from nodetune.node.gpu.selftest import watch  # the controller can spare its pynvml

        driver_root.load(self._root, cuda.COMPILER, cuda.LIBRARY)
        self._watch = watch.GpuWatch(self._root, self._found.index or 0)
        return self.state()

    def state(self) -> GpuState:
        self._watch.collect_xids()
        return GpuState(self._watch.health(), self._watch.xids)

    def start(self) -> GpuMeasurements:
        """Make a context, unless the GPU is in use, and see that a kernel runs."""
        watch, found = self._watch, self._found
        if watch.health().get("in_mig_mode"):
            raise NotPassed(UNKNOWN, _IN_MIG_MODE, "test it after `nvidia-smi -mig 0`")
        watch.require_idle()
        watch.follow_xids()
        self._session = session = Session(cuda.start([found.uuid]), 0, self._ptx)
        launches.round_trips_us(session, seconds=0, fewest=1)
        clock_khz = session.attribute(Attribute.MEMORY_CLOCK_RATE)
        bus_bits = session.attribute(Attribute.GLOBAL_MEMORY_BUS_WIDTH)
        found.memory_limit_gb_s = round(2 * clock_khz * 1000 * bus_bits / 8 / 1e9, 1) or None
        return found

    def launches(self, cpu: int, seconds: float) -> Launches:
        self.require_alone()
        os.sched_setaffinity(0, [cpu])
        return launches.measure(self._session, seconds)

    def feed(self, seconds: float) -> float:
        self.require_alone()
        return launches.feed_percent(self._session, seconds)

    def measure(self, cpus: Cpus, seconds: float) -> GpuMeasurements:
        """Time launches and copies from the near CPU, and copies from the far one too."""
        found, session = self._found, self._session
        found.cpu, found.cpu_is_near = cpus.near, cpus.is_near
        timed = self.launches(cpus.near, seconds)
        found.launch_p50_us, found.launch_p99_us = timed.p50_us, timed.p99_us
        found.launch_p999_us, found.feed_percent = timed.p999_us, timed.feed_percent
        found.to_gpu_gb_s, found.from_gpu_gb_s = copies.with_host(session)
        self._read_link()
        if cpus.far is not None:
            os.sched_setaffinity(0, [cpus.far])
            found.far_to_gpu_gb_s, found.far_from_gpu_gb_s = copies.with_host(session)
        os.sched_setaffinity(0, cpus.usable)
        found.within_gpu_gb_s = copies.within_gpu(session)
        return found

    def stress(self, seconds: float) -> GpuMeasurements:
        """Go on with the work whose results are known, for one round or more."""
        stress = self._stress = self._stress or Stress(self._session)
        end = time.monotonic() + seconds
        stress.run_round(self._look)
        while time.monotonic() < end:
            stress.run_round(self._look)
        self._found.compute_gop_s, self._found.checked_gb = stress.compute_gop_s, stress.checked_gb
        return self._found

    def release(self) -> None:
        """Give up the context, of which a GPU in exclusive mode can have only one."""
        self.require_alone()
        self._session.release()

    def require_alone(self) -> None:
        self._watch.require_no_other_context(own=1)

    def _read_link(self) -> None:
        """An idle link slows down, so this follows the copies at once."""
        found, sample = self._found, self._watch.sample()
        found.link_generation, found.link_width = sample["link_generation"], sample["link_width"]
        found.top_link_generation = self._watch.device.top_generation
        lane_mib_s = MIB_S_OF_A_LANE.get(found.top_link_generation or 0)
        if lane_mib_s and found.link_width:
            found.link_limit_gb_s = round(lane_mib_s * found.link_width * _MIB / 1e9, 1)

    def _look(self) -> None:
        self.require_alone()
        self._watch.collect_xids()
        found, sample = self._found, self._watch.sample()
        clocks = filter(None, [found.lowest_clock_mhz, sample["sm_clock_mhz"]])
        found.lowest_clock_mhz = min(clocks, default=None)
        found.clock_reasons = sorted({*found.clock_reasons, *sample.get("clock_reasons", [])})


class Peers:
    """Several GPUs in one process, which copies between them need."""

    _cuda: Any = None

    def __init__(self, uuids: list[str], ptx: str, root: str) -> None:
        self._uuids, self._ptx, self._root = uuids, ptx, root
        self._joined: dict[str, tuple[Session, Buffer]] = {}

    def join(self, uuid: str) -> None:
        if self._cuda is None:
            driver_root.load(self._root, cuda.COMPILER, cuda.LIBRARY)
            driver_root.enter(self._root)
            self._cuda = cuda.start(self._uuids)
        session = Session(self._cuda, self._uuids.index(uuid), self._ptx)
        self._joined[uuid] = session, session.allocate(copies.buffer_size(session))

    def copy(self, sender: str, receiver: str) -> float:
        (sending, source), (receiving, target) = self._joined[sender], self._joined[receiver]
        size = min(source.size, target.size)
        source, target = source._replace(size=size), target._replace(size=size)
        return copies.to_peer(sending, source, receiving, target)
