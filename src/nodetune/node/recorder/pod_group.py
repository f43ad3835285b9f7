"""Pods that are read together, at one pace."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from nodetune.node.pods.cgroups import ROOT, Cgroups
from nodetune.node.recorder.attribution.episodes import Episode, Slicer, main_cause
from nodetune.node.recorder.attribution.losses import Reading
from nodetune.node.recorder.cpu_counters import CpuCounters, Disturbances
from nodetune.node.recorder.culprits import CulpritFinder, Seconds, Victim
from nodetune.node.recorder.exposure import Exposure
from nodetune.node.recorder.interrupt_timer import InterruptTimer
from nodetune.node.recorder.pace import CGROUP_S, POD_S, THREAD_S, Budget, Pace
from nodetune.node.recorder.pod_counters import PodCounters
from nodetune.node.recorder.pod_list import ListedPod, PodList
from nodetune.node.recorder.switch_log import Switches

# Without pressure files every thread is read each time, so that is done less often.
_PERIOD_S, _PERIOD_WITHOUT_PRESSURE_S = 1, 3
# After a longer delay, as when the recorder was frozen, a loss has no time or culprit to speak of.
_LONGEST_DELAY_S = 60


@dataclass
class _Followed:
    pod: ListedPod
    counters: PodCounters
    read_at: float
    slicer: Slicer = field(default_factory=Slicer)
    exposure: Exposure | None = None


class PodGroup:
    """Reads its pods' own counters. Times are monotonic, and `offset_s` makes them the wall's."""

    _IS_CLOSE = False

    def __init__(
        self, budget: Budget, pods: PodList, switches: Switches, root: str, now_s: float
    ) -> None:
        self.pace = Pace(budget, now_s)
        self._cgroups, self._cpu_counters = Cgroups(root + ROOT), CpuCounters(root)
        self._finder = CulpritFinder(pods, switches, self._cpu_counters, root)
        self._followed: dict[str, _Followed] = {}

    @property
    def pods(self) -> list[ListedPod]:
        return [each.pod for each in self._followed.values()]

    @property
    def has_pressure(self) -> bool:
        return not self._followed or any(e.counters.has_pressure for e in self._followed.values())

    def is_overdue(self, now_s: float) -> bool:
        return now_s - self.pace.due_at > _LONGEST_DELAY_S

    def follow(self, pods: Iterable[ListedPod], now_s: float) -> None:
        known, self._followed = self._followed, {}
        for pod in pods:
            if each := known.get(pod.cgroup):
                each.pod, self._followed[pod.cgroup] = pod, each
            elif self._cgroups.exists(pod.cgroup):
                counters = PodCounters(self._cgroups, pod.cgroup, now_s, closely=self._IS_CLOSE)
                self._followed[pod.cgroup] = _Followed(pod, counters, now_s)

    def schedule(self, now_s: float, cost_s: float) -> None:
        period_s = _PERIOD_S if self.has_pressure else _PERIOD_WITHOUT_PRESSURE_S
        self.pace.note_reading(now_s, cost_s, period_s)

    def times(self, now_s: float | None, offset_s: float) -> dict[str, tuple[float, float]]:
        """Return the time that a reading at `now_s` would cover of each pod. None is no reading."""
        if now_s is not None and self.is_overdue(now_s):
            return {pod.name: (now_s + offset_s, now_s + offset_s) for pod in self.pods}
        return {
            each.pod.name: (each.read_at + offset_s, (now_s or each.read_at) + offset_s)
            for each in self._followed.values()
        }

    def read(self, now_s: float, offset_s: float) -> list[tuple[Seconds, Episode]]:
        """Return the culprits of each pod that lost time, with the slice that holds the loss."""
        span = self.pace.read_at, now_s
        disturbances, readings = self._read_pods(span)
        cost_s, victims = 0.0, []
        for each, reading in zip(self._followed.values(), readings):
            each.read_at = now_s
            cost_s += POD_S + THREAD_S * reading.threads_read + CGROUP_S * reading.cgroups_listed
            if reading.is_loss and not self.is_overdue(now_s):
                victims.append(Victim(each.pod, each.counters, reading))

        losses = []
        for (pod, counters, reading), found in zip(
            victims, self._finder.find(victims, disturbances, span)
        ):
            times = now_s - reading.elapsed_s + offset_s, now_s + offset_s
            loss = Episode(pod.name, pod.tier, main_cause(found.seconds), *times, reading.lost_s)
            loss.from_counters_s, loss.culprits = found.from_counters_s, dict(found.seconds)
            loss.qos = pod.qos
            loss.has_whole_cpus = pod.qos == "Guaranteed" and counters.has_whole_limit
            losses.append((found.seconds, self._followed[pod.cgroup].slicer.add(loss)))
        # By its next reading the switches may no longer show a loss, so counters must.
        if self._followed and not self._IS_CLOSE:
            self._finder.note_usage()
        self.schedule(now_s, cost_s + self._finder.cost_s)
        return losses

    def _read_pods(self, span: tuple[float, float]) -> tuple[Disturbances, list[Reading]]:
        counters = (each.counters for each in self._followed.values())
        return Disturbances(), [each.read(span[1], is_exposed=False) for each in counters]


class CloseGroup(PodGroup):
    """Also measures what interrupts and the hypervisor take from its pods."""

    _IS_CLOSE = True

    def __init__(
        self, budget: Budget, pods: PodList, switches: Switches, root: str, now_s: float
    ) -> None:
        super().__init__(budget, pods, switches, root, now_s)
        self._timer = InterruptTimer(root)
        self._cpu_counters.read(0)

    def close(self) -> None:
        self._timer.close()

    def _read_pods(self, span: tuple[float, float]) -> tuple[Disturbances, list[Reading]]:
        """Read the pods, and time the interrupts on the CPUs where they ran."""
        disturbances = self._cpu_counters.read(span[1] - span[0])
        self._timer.begin_reading(span)
        readings, interrupted, levels = [], set(), disturbances.levels
        for each in self._followed.values():
            counters = each.counters
            exposure = each.exposure = each.exposure or Exposure(self._timer)
            # The CPUs' counters have more time than a pod has that came since the last reading.
            is_whole = each.read_at <= span[0]
            is_exposed = is_whole and bool(exposure.suspects(levels, counters.cpus, span[1]))
            reading = counters.read(span[1], is_exposed=is_exposed)
            if is_exposed and reading.runs:
                ran = counters.locate(reading)
                interrupted.update(exposure.add_losses(reading, ran, disturbances))
            readings.append(reading)
        self._timer.follow(sorted(interrupted, key=levels.__getitem__, reverse=True))
        return disturbances, readings
