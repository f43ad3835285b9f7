"""Divides a pod's loss among its culprits, by the best evidence that the node offers."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodetune.node.pods.cgroups import ROOT, Cgroups, online_cpus
from nodetune.node.recorder import pace
from nodetune.node.recorder.attribution import causes
from nodetune.node.recorder.attribution.causes import ITSELF, NOBODY, Culprit, scaled
from nodetune.node.recorder.attribution.losses import NOTABLE_PART, Reading
from nodetune.node.recorder.cpu_counters import CpuCounters, Disturbances
from nodetune.node.recorder.owners import Owners
from nodetune.node.recorder.pod_counters import PodCounters
from nodetune.node.recorder.pod_list import ListedPod, PodList
from nodetune.node.recorder.switch_log import Switches
from nodetune.node.recorder.usage import Usage
from nodetune.node.recorder.weights import Weights

# These bound the cost of one reading. Victims share the switches.
_MOST_SWITCHES, _LEAST_SWITCHES, _MOST_WAITERS, _MOST_TRACED = 512, 128, 8, 8
_LONGEST_UNSEEN_S = 2
# For this long, a process's id is taken not to have been used again.
_PIDS_LAST_S = 4

Seconds = dict[Culprit, float]


class Victim(NamedTuple):
    pod: ListedPod
    counters: PodCounters
    reading: Reading

    def itself(self, cause: str) -> Culprit:
        return Culprit(cause, self.pod.name, ITSELF)

    def is_notable(self, seconds: float) -> bool:
        return seconds >= NOTABLE_PART * self.reading.lost_s


class Culprits(NamedTuple):
    seconds: Seconds
    from_counters_s: float  # the part that rests on who used the most


class CulpritFinder:
    def __init__(
        self, pods: PodList, switches: Switches, cpu_counters: CpuCounters, root: str
    ) -> None:
        self._pods, self._switches, self._cpu_counters = pods, switches, cpu_counters
        self._root, self._usage, self._online = root, Usage(Cgroups(root + ROOT)), online_cpus()
        self._owners, self._span = Owners(pods, None), (0.0, 0.0)
        self._cost_s = 0.0

    @property
    def cost_s(self) -> float:
        """The CPU time that the last reading's search counts for."""
        return self._cost_s + pace.USAGE_S * self._usage.files_read

    def find(
        self, victims: Sequence[Victim], disturbances: Disturbances, span: tuple[float, float]
    ) -> list[Culprits]:
        """Return the culprits of each victim, for the reading that spans these monotonic times."""
        is_adjacent = span[1] - self._span[1] < _PIDS_LAST_S
        self._owners = self._owners.for_next_reading(self._switches.log, is_adjacent=is_adjacent)
        self._span, self._cost_s = span, pace.VICTIM_S * len(victims)
        self._usage.begin_reading(span)
        worst = heapq.nlargest(_MOST_TRACED, victims, key=lambda victim: victim.reading.contended_s)
        most = max(_LEAST_SWITCHES, _MOST_SWITCHES // max(1, len(worst)))
        switches = {victim.pod.cgroup: most for victim in worst}
        weights, found = Weights(self._pods, self._root), []
        for victim in victims:
            traced = self._of_wait(victim, switches.get(victim.pod.cgroup, 0))
            by_use = _sum(
                {} if traced else self._of_wait_by_use(victim),
                self._of_memory(victim),
                self._of_io(victim),
            )
            limit = {victim.itself(causes.OWN_LIMIT): victim.reading.limit_s}
            steal = {Culprit(causes.STEAL, "the hypervisor"): victim.reading.steal_s}
            seconds = _sum(traced, by_use, limit, steal, self._of_interrupts(victim, disturbances))
            seconds = {weights.explain(c, victim.pod): taken_s for c, taken_s in seconds.items()}
            is_sure = victim.itself(causes.MEMORY)
            found.append(Culprits(seconds, sum(by_use.values()) - by_use.get(is_sure, 0)))
        return found

    def note_usage(self) -> None:
        """Read who has used the CPUs, so that the next reading has figures to compare with."""
        self._usage.cpu(())

    def _of_wait(self, victim: Victim, most: int) -> Seconds:
        """Return who ran while the pod waited, or nothing if `most` switches do not show that."""
        pod, counters, reading = victim
        if not victim.is_notable(reading.contended_s):
            return {NOBODY: reading.contended_s}
        if not (most and (log := self._switches.log)):
            return {}
        waiters = heapq.nlargest(_MOST_WAITERS, reading.waits, key=reading.waits.__getitem__)
        schedule = log.schedule(waiters, counters.cpus or self._online, self._span, most)
        self._cost_s += pace.SWITCH_S * most
        if not schedule.has_switches:
            return {}
        part = (schedule.end_s - schedule.start_s) / reading.elapsed_s
        tasks = schedule.ran_instead({tid: reading.waits[tid] * part for tid in waiters})
        found = self._owners.of_tasks(tasks, pod)
        # That a CPU idles while the pod is throttled needs no other explanation.
        throttled_s = sum(found.values()) * reading.limit_s / reading.waited_s
        found[NOBODY] = max(0, found.get(NOBODY, 0) - throttled_s)
        unseen_s = schedule.start_s - self._span[0]
        if unseen_s > _LONGEST_UNSEEN_S and found[NOBODY] > sum(found.values()) / 2:
            return {}  # the wait was over before these switches
        return scaled(found, reading.contended_s)

    def _of_wait_by_use(self, victim: Victim) -> Seconds:
        pod, counters, reading = victim
        cpus = list(counters.locate(reading) or counters.cpus or self._online)
        excess_s = reading.ran_s + reading.contended_s - len(cpus) * reading.elapsed_s
        own_s = min(reading.contended_s, max(0, excess_s))
        others = self._usage.cpu(cpus)
        others.pop(pod.cgroup, None)
        found = scaled(self._users(others, pod), reading.contended_s - own_s)
        own = {victim.itself(causes.OWN_THREADS): own_s}
        return _sum(found or {NOBODY: reading.contended_s - own_s}, own)

    def _of_memory(self, victim: Victim) -> Seconds:
        seconds = victim.reading.memory_s
        if victim.is_notable(seconds) and victim.counters.hit_memory_limit():
            return {victim.itself(causes.MEMORY): seconds}
        usage = self._usage.memory() if victim.is_notable(seconds) else {}
        return self._of_stall(causes.MEMORY, seconds, usage, victim.pod)

    def _of_io(self, victim: Victim) -> Seconds:
        seconds = victim.reading.io_s
        usage = self._usage.io() if victim.is_notable(seconds) else {}
        return self._of_stall(causes.IO, seconds, usage, victim.pod)

    def _of_stall(
        self, cause: str, seconds: float, usage: Mapping[str, float], pod: ListedPod
    ) -> Seconds:
        users = {Culprit(cause, user.name): n for user, n in self._users(usage, pod).items()}
        return scaled(users or {Culprit(cause, ""): 1}, seconds)

    def _users(self, usage: Mapping[str, float], pod: ListedPod) -> Seconds:
        return _sum(*({self._owners.of_cgroup(cgroup, pod): n} for cgroup, n in usage.items()))

    def _of_interrupts(self, victim: Victim, disturbances: Disturbances) -> Seconds:
        found = []
        for cpu, taken_s in victim.reading.interrupts.items():
            counts = disturbances.irqs.get(cpu, {}) if taken_s else {}
            names = {self._cpu_counters.name_of(irq): count for irq, count in counts.items()}
            by_name = scaled(names or {f"softirqs on CPU {cpu}": 1}, taken_s)
            found.append({Culprit(causes.INTERRUPTS, name): s for name, s in by_name.items()})
        return _sum(*found)


def _sum(*parts: Mapping[Culprit, float]) -> Seconds:
    total: Seconds = {}
    for part in parts:
        for culprit, seconds in part.items():
            if seconds > 0:
                total[culprit] = total.get(culprit, 0) + seconds
    return total
