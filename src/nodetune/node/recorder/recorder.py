"""Reads the followed pods when they are due, and notes the losses that it finds."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from nodetune.model.profile import Tiers
from nodetune.node.recorder.attribution.causes import Culprit
from nodetune.node.recorder.attribution.episodes import Episode
from nodetune.node.recorder.pace import Budget
from nodetune.node.recorder.pod_group import CloseGroup, PodGroup
from nodetune.node.recorder.pod_list import ListedPod, PodList
from nodetune.node.recorder.switch_log import Switches

# With the wake-ups and the saves, these stay under 0.5% of a CPU.
CLOSELY, _LOOSELY = Budget(0.002, 30), Budget(0.001, 60)
# A group that is due this soon is read now, which saves a wake-up.
_EARLY_S = 0.5

PodFilter = Callable[[ListedPod], bool]


class Tick(NamedTuple):
    """What one reading covered and found. Times are by the wall clock."""

    start_s: float  # with `end_s`, the further time for which every pod has now been read
    end_s: float
    pods: list[str]
    losses: dict[str, dict[Culprit, float]]  # by pod
    slices: list[Episode]  # those that changed
    # The pods' own further times, where they differ. One that was not read has an empty time.
    times: Mapping[str, tuple[float, float]] = MappingProxyType({})


class FlightRecorder:
    def __init__(
        self,
        rules: Tiers,
        follows: PodFilter,
        root: str = "",
        *,
        closely: PodFilter = lambda pod: True,
        budget: Budget = CLOSELY,
    ) -> None:
        """Follow some pods. Those that it follows `closely` have the `budget` to themselves."""
        self._follows, self._closely = follows, closely
        self._pods, self._switches = PodList(rules, root), Switches()
        self._pods.refresh(time.monotonic())
        now_s = time.monotonic()
        self._close = CloseGroup(budget, self._pods, self._switches, root, now_s)
        self._loose = PodGroup(_LOOSELY, self._pods, self._switches, root, now_s)
        self._groups = self._close, self._loose
        self._follow_pods(now_s)
        for group in self._groups:
            group.schedule(now_s, 0)

    @property
    def pods(self) -> list[ListedPod]:
        return [pod for group in self._groups for pod in group.pods]

    @property
    def limitations(self) -> list[str]:
        """What the node lacks, and what that costs."""
        found = []
        if error := self._switches.error:
            found.append(
                f"perf events cannot be opened ({error}), so culprits come from CPU-time counters, "
                "which is weaker: they show who was busy, and not who was in the pod's way"
            )
        if not all(group.has_pressure for group in self._groups):
            found.append(
                "the kernel keeps no pressure figures, so waits for memory and disks are not "
                'seen: add "psi=1" to `kernel.args`'
            )
        return found

    @property
    def due_in_s(self) -> float:
        """The time until the next reading."""
        return max(0, min(group.pace.due_at for group in self._groups) - time.monotonic())

    def close(self) -> None:
        self._close.close()
        self._switches.close()

    def tick(self, *, every_pod: bool = False) -> Tick:
        """Read the pods that are due, or else those that are due next."""
        now_s, wall_s = time.monotonic(), time.time()
        offset_s, until_s = wall_s - now_s, now_s + self.due_in_s + _EARLY_S
        start_s = min(group.pace.read_at for group in self._groups)
        was_frozen = any(group.is_overdue(now_s) for group in self._groups)
        relisted = self._pods.refresh(now_s)

        times: dict[str, tuple[float, float]] = {}
        losses, slices = {}, []
        for group in self._groups:
            is_due = every_pod or group.pace.due_at <= until_s
            times.update(group.times(now_s if is_due else None, offset_s))
            for culprits, held in group.read(now_s, offset_s) if is_due else ():
                losses[held.pod] = culprits
                slices.append(held)
        if relisted:
            self._follow_pods(now_s)
        if losses or self._switches.error:
            self._switches.open()
        end_s = min(group.pace.read_at for group in self._groups)
        start_s = end_s if was_frozen else start_s
        return Tick(start_s + offset_s, end_s + offset_s, list(times), losses, slices, times)

    def _follow_pods(self, now_s: float) -> None:
        followed = [p for p in self._pods.by_uid.values() if self._follows(p) and not p.is_probe]
        self._close.follow([pod for pod in followed if self._closely(pod)], now_s)
        self._loose.follow([pod for pod in followed if not self._closely(pod)], now_s)
        # Each context switch then costs a little, so that waits for such a pod or for a loss.
        if self._close.pods:
            self._switches.open()
