"""Each running pod with its tier, protection, CPU wait and throttling. It only reads."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass, field
from typing import Any

from nodetune.model import documents, paths
from nodetune.model.cpuset import CpuSet
from nodetune.model.plan import Plan
from nodetune.model.pod import Pod
from nodetune.model.profile import Tiers
from nodetune.node import files, runtime
from nodetune.node.agent.originals import Originals
from nodetune.node.cgroups import ROOT, Cgroups
from nodetune.tiers import CRITICAL, tier_of
from nodetune.tiers.protection import UNPROTECTED, Placed, Rating, rate

# A pod that waits this share of the time in which it wants a CPU is named as starved.
_WAITING_PERCENT = 10


def observe_window(seconds: float = 2.0) -> dict[str, Any]:
    observer = Observer()
    running = os.path.islink(paths.invocation_link(paths.AGENT_UNIT))
    observer.observe(agent_running=running)
    time.sleep(seconds)
    return observer.observe(agent_running=running)


def notes(observed: dict[str, Any]) -> list[str]:
    """What an operator should know, from one observation."""
    found = []
    if observed["agent"] == "degraded":
        found.append("the agent is not attached over NRI, so ordering is not guaranteed")
    for pod in observed["pods"]:
        name = f"{pod['namespace']}/{pod['name']}"
        if pod["gpu"] and pod["cpu_wait_percent"] >= _WAITING_PERCENT:
            found.append(
                f"the GPU pod {name} waits for CPU {pod['cpu_wait_percent']:.0f}% of the time"
            )
        if pod["fix"]:
            found.append(f"{name} is {pod['protection']}: {pod['reason']}; {pod['fix']}")
    return found


@dataclass
class _Usage:
    """Threads come and go, so totals are built from each one's growth between looks."""

    threads: dict[int, tuple[int, ...]] = field(default_factory=dict)
    totals: tuple[int, ...] = (0, 0, 0)  # ns running, ns waiting, involuntary switches
    periods: dict[str, tuple[int, int]] = field(default_factory=dict)  # all and throttled
    runnable: set[int] = field(default_factory=set)
    looked_ns: int = 0
    throttled_periods: int = 0
    throttled_us: int = 0
    throttled_us_of: dict[str, int] = field(default_factory=dict)


class Observer:
    """Percentages cover the time since the previous look."""

    def __init__(self, root: str = "") -> None:
        self._root = root
        self._cgroups = Cgroups(root + ROOT)
        self._finder = runtime.PodFinder(root)
        self._usage: dict[str, _Usage] = {}

    def observe(self, *, agent_running: bool) -> dict[str, Any]:
        agent, tiered = self._tiered_pods(agent_running)
        tiered = [(pod, tier) for pod, tier in tiered if self._cgroups.threads(pod.cgroup)]
        self._usage = {pod.cgroup: self._usage.get(pod.cgroup, _Usage()) for pod, _ in tiered}
        figures = {pod.cgroup: self._measure(pod.cgroup) for pod, _ in tiered}
        exclusive = self._exclusive([pod for pod, _ in tiered])
        originals = Originals(self._root + paths.AGENT_ORIGINALS)
        placed = [
            Placed(
                pod,
                tier,
                originals.of(pod.cgroup, live).weight,
                pod.cgroup in exclusive,
                figures[pod.cgroup]["throttled_percent"] > 0,
            )
            for pod, tier in tiered
            if (live := self._cgroups.read(pod.cgroup))
        ]
        obstacle = _obstacle(agent)
        rows = []
        for subject in placed:
            pod = subject.pod
            rating = (obstacle or rate(subject, placed)) if subject.tier == CRITICAL else None
            names = {
                "uid": pod.uid,
                "namespace": pod.namespace,
                "name": pod.name,
                "cgroup": pod.cgroup,
            }
            traits = {
                "qos": pod.qos,
                "gpu": pod.has_gpu,
                "tier": subject.tier,
                "exclusive": subject.exclusive,
            }
            rated = rating._asdict() if rating else dict.fromkeys(Rating._fields)
            rows.append({**names, **traits, **rated, **figures[pod.cgroup]})
        runnable = re.search(r"(\d+)/\d+", files.read("/proc/loadavg"))
        return {
            "agent": agent,
            "runnable": int(runnable[1]) if runnable else 0,
            "pods": sorted(rows, key=lambda row: (row["namespace"], row["name"])),
        }

    def _tiered_pods(self, agent_running: bool) -> tuple[str, list[tuple[Pod, str]]]:
        status = files.read(self._root + paths.AGENT_STATUS)
        if agent_running and status:
            stored = documents.load(status, paths.AGENT_STATUS)
            tiers = [row.pop("tier") for row in stored["pods"]]
            pods = [Pod(**row) for row in stored["pods"]]
            return ("attached" if stored["attached"] else "degraded"), list(zip(pods, tiers))
        plan = files.read(self._root + paths.PLAN)
        rules = Plan.load(plan).profile.tiers if plan else Tiers()
        return "not running", [(pod, tier_of(pod, rules)) for pod in self._finder.find()]

    def _measure(self, cgroup: str) -> dict[str, Any]:
        usage = self._usage[cgroup]
        looks = {thread: _look_at(thread) for thread in self._cgroups.threads(cgroup)}
        threads = {thread: look[1:] for thread, look in looks.items() if look}
        growth = [
            sum(
                max(0, now[i] - usage.threads.get(thread, (0, 0, 0))[i])
                for thread, now in threads.items()
            )
            for i in range(3)
        ]
        # The kernel counts a wait when it ends, so a thread that never got a CPU shows none.
        runnable = {thread for thread, look in looks.items() if look and look[0]}
        starved = [t for t in runnable & usage.runnable if threads[t] == usage.threads[t]]
        now_ns = time.monotonic_ns()
        unended_wait = len(starved) * (now_ns - usage.looked_ns)
        usage.threads, usage.runnable, usage.looked_ns = threads, runnable, now_ns
        usage.totals = tuple(total + grown for total, grown in zip(usage.totals, growth))
        ran, waited = growth[0], growth[1] + unended_wait
        return {
            "cpu_wait_percent": round(100 * waited / (ran + waited), 1) if ran + waited else 0.0,
            "throttled_percent": self._throttling(cgroup, usage),
            "cpu_s": self._cgroups.stat(cgroup).get("usage_usec", 0) / 1e6,
            "wait_s": usage.totals[1] / 1e9,
            "involuntary_switches": usage.totals[2],
            "runnable": len(runnable),
            "throttled_periods": usage.throttled_periods,
            "throttled_s": usage.throttled_us / 1e6,
        }

    def _throttling(self, cgroup: str, usage: _Usage) -> float:
        """A limit sits on the pod and on each container; the worst of them is what counts."""
        stats = {
            group: self._cgroups.stat(group) for group in self._cgroups.with_descendants(cgroup)
        }
        periods = {g: (s.get("nr_periods", 0), s.get("nr_throttled", 0)) for g, s in stats.items()}
        held_us = {group: stat.get("throttled_usec", 0) for group, stat in stats.items()}
        grown = [
            (every - usage.periods.get(group, (0, 0))[0], cut - usage.periods.get(group, (0, 0))[1])
            for group, (every, cut) in periods.items()
        ]
        usage.throttled_periods += max([0, *(cut for _, cut in grown)])
        usage.throttled_us += max(
            [0, *(us - usage.throttled_us_of.get(g, 0) for g, us in held_us.items())]
        )
        usage.periods, usage.throttled_us_of = periods, held_us
        return round(max((100 * cut / every for every, cut in grown if every > 0), default=0.0), 1)

    def _exclusive(self, pods: list[Pod]) -> set[str]:
        """Guaranteed pods with a container whose CPUs no other pod's container is given."""
        given = {
            pod.cgroup: [
                cpus
                for group in self._cgroups.with_descendants(pod.cgroup)[1:]
                if (cpus := CpuSet.parse(files.read(f"{self._cgroups.root}/{group}/cpuset.cpus")))
            ]
            for pod in pods
        }
        plan = files.read(self._root + paths.PLAN)
        reserved = Plan.load(plan).housekeeping if plan else CpuSet()
        shared = CpuSet.union(
            cpus for pod in pods if pod.qos != "Guaranteed" for cpus in given[pod.cgroup]
        )
        return {
            pod.cgroup
            for pod in pods
            if pod.qos == "Guaranteed"
            and any(not cpus & (shared | reserved) for cpus in given[pod.cgroup])
        }


def _obstacle(agent: str) -> Rating | None:
    if files.read("/sys/kernel/sched_ext/state").strip() == "enabled":
        return Rating(UNPROTECTED, "a sched_ext scheduler ignores cgroup tiers", "unload it")
    if agent == "not running":
        return Rating(UNPROTECTED, "the tier agent is not running", "run `nodetune apply`")
    return None


def _look_at(thread: int) -> tuple[int, ...] | None:
    """Whether it is runnable, then its counters."""
    schedule, status = (
        files.read(f"/proc/{thread}/schedstat").split(),
        files.read(f"/proc/{thread}/status"),
    )
    switches = re.search(r"nonvoluntary_ctxt_switches:\s*(\d+)", status)
    if not (schedule and switches):
        return None
    return int("\nState:\tR" in status), int(schedule[0]), int(schedule[1]), int(switches[1])
