"""Takes one reading of each followed pod, and notes the losses that it finds."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from nodetune.attribution import Culprit
from nodetune.attribution.episodes import Episode, Slicer, main_cause
from nodetune.model.profile import Tiers
from nodetune.node.cgroups import ROOT, Cgroups
from nodetune.node.recorder.cpu_counters import CpuCounters, Disturbances
from nodetune.node.recorder.culprits import CulpritFinder, Victim
from nodetune.node.recorder.exposure import Exposure
from nodetune.node.recorder.interrupt_timer import InterruptTimer
from nodetune.node.recorder.pod_counters import PodCounters
from nodetune.node.recorder.pod_list import ListedPod, PodList

# More pods than this are read less often than once a second, which bounds the cost.
_PODS_A_SECOND = 24
# Without pressure files every thread is read each time, so that is done less often too.
_SLOWER_WITHOUT_PRESSURE = 3
# After a longer pause, as when the recorder was frozen, a loss has no time or culprit to speak of.
_LONGEST_READING_S = 60


class Tick(NamedTuple):
    """What one reading covered and found. Times are by the wall clock."""

    start_s: float
    end_s: float
    pods: list[str]
    losses: dict[str, dict[Culprit, float]]  # by pod
    slices: list[Episode]  # those that changed


@dataclass
class _Followed:
    pod: ListedPod
    counters: PodCounters
    exposure: Exposure
    slicer: Slicer = field(default_factory=Slicer)


class Recorder:
    def __init__(self, rules: Tiers, follows: Callable[[ListedPod], bool], root: str = "") -> None:
        self._follows = follows
        self._cgroups, self._pods = Cgroups(root + ROOT), PodList(rules, root)
        self._cpu_counters, self._timer = CpuCounters(root), InterruptTimer(root)
        self._finder = CulpritFinder(self._pods, self._cgroups, self._cpu_counters)
        self._followed: dict[str, _Followed] = {}
        self._pods.refresh(time.monotonic())
        self._read_at = time.monotonic()
        self._cpu_counters.read(0)
        self._follow_pods()

    @property
    def pods(self) -> list[ListedPod]:
        return [each.pod for each in self._followed.values()]

    @property
    def limitations(self) -> list[str]:
        """What the node lacks, and what that costs."""
        found = []
        if error := self._finder.perf_error:
            found.append(
                f"perf events are not allowed ({error}), so culprits come from CPU-time counters, "
                "which is weaker: they show who was busy, and not who was in the pod's way"
            )
        if not self._has_pressure:
            found.append(
                "the kernel keeps no pressure figures, so waits for memory and disks are not "
                'seen: add "psi=1" to `kernel.args`'
            )
        return found

    @property
    def due_in_s(self) -> float:
        """The time until the next reading."""
        period_s = max(1, len(self._followed) / _PODS_A_SECOND)
        period_s *= 1 if self._has_pressure else _SLOWER_WITHOUT_PRESSURE
        return max(0, self._read_at + min(period_s, _LONGEST_READING_S / 2) - time.monotonic())

    def close(self) -> None:
        self._timer.close()
        self._finder.close()

    def tick(self) -> Tick:
        span, wall_s = (self._read_at, time.monotonic()), time.time()
        self._read_at, elapsed_s = span[1], span[1] - span[0]
        disturbances = self._cpu_counters.read(elapsed_s)
        victims = self._read_pods(disturbances, span)
        relisted = self._pods.refresh(span[1])
        if elapsed_s > _LONGEST_READING_S:
            elapsed_s, victims = 0, []
        tick = Tick(wall_s - elapsed_s, wall_s, [pod.name for pod in self.pods], {}, [])
        for (pod, _, reading), found in zip(
            victims, self._finder.find(victims, disturbances, span)
        ):
            about = pod.name, pod.tier, main_cause(found.seconds), tick.start_s, tick.end_s
            loss = Episode(*about, reading.lost_s, found.from_counters_s, dict(found.seconds))
            tick.losses[pod.name] = found.seconds
            tick.slices.append(self._followed[pod.cgroup].slicer.add(loss))
        if relisted:
            self._follow_pods()
        return tick

    @property
    def _has_pressure(self) -> bool:
        return not self._followed or any(e.counters.has_pressure for e in self._followed.values())

    def _follow_pods(self) -> None:
        known, self._followed = self._followed, {}
        for pod in filter(self._follows, self._pods.by_uid.values()):
            if each := known.get(pod.cgroup):
                each.pod, self._followed[pod.cgroup] = pod, each
            elif self._cgroups.exists(pod.cgroup):
                counters = PodCounters(self._cgroups, pod.cgroup, self._read_at)
                self._followed[pod.cgroup] = _Followed(pod, counters, Exposure(self._timer))
        # Each context switch then costs a little, so that waits until there is a pod to follow.
        if self._followed:
            self._finder.log_switches()

    def _read_pods(self, disturbances: Disturbances, span: tuple[float, float]) -> list[Victim]:
        """Return the pods that lost time, and time the interrupts on the CPUs where pods ran."""
        self._timer.begin_reading(span)
        victims, interrupted, levels = [], set(), disturbances.levels
        for each in self._followed.values():
            counters = each.counters
            is_exposed = bool(each.exposure.suspects(levels, counters.cpus, span[1]))
            reading = counters.read(span[1], is_exposed=is_exposed)
            if is_exposed and reading.runs:
                ran = counters.locate(reading)
                interrupted.update(each.exposure.add_losses(reading, ran, disturbances))
            if reading.is_loss:
                victims.append(Victim(each.pod, counters, reading))
        self._timer.follow(sorted(interrupted, key=levels.__getitem__, reverse=True))
        return victims
