"""Reports each running pod's tier, protection, CPU wait and throttling. It only reads."""

from __future__ import annotations

import os
import re
import time
from dataclasses import replace

from nodetune.model import paths
from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import InputError, NodetuneError
from nodetune.model.plan import Plan
from nodetune.model.pod import Pod, uid_of_cgroup
from nodetune.model.profile import Tiers
from nodetune.model.tiers import BATCH, CRITICAL, RAISE
from nodetune.node.function import node_function
from nodetune.node.linux import files
from nodetune.node.linux.tree import Folder
from nodetune.node.pods import listing
from nodetune.node.pods.cgroups import ROOT, Cgroups, online_cpus
from nodetune.node.pods.pod_usage import PodUsage
from nodetune.node.pods.work import Work
from nodetune.node.tiers.agent.originals import Originals
from nodetune.node.tiers.agent.status_file import AgentStatus
from nodetune.node.tiers.locality import Locality
from nodetune.node.tiers.observed import Observation, ObservedPod, ObservedWindow, PodPlace
from nodetune.node.tiers.policy.placement import Placement
from nodetune.node.tiers.policy.protection import UNPROTECTED, PodState, Rating, rate
from nodetune.node.tiers.tier_mode import ModeDetector

# A pod that waits this share of the time in which it wants a CPU is named as starved.
_WAITING_PERCENT = 10
_BUSY_CPUS = 0.05


@node_function(takes_s=lambda seconds, **_: seconds)
def observe_window(seconds: float = 2.0, root: str = "") -> ObservedWindow:
    """Watch the pods for a while."""
    observer, tree = Observer(root), Folder(root or "/")
    running = os.path.islink(root + paths.invocation_link(paths.AGENT_UNIT))
    pods_before = set(Work.read(tree).pods)
    observer.observe(agent_running=running)
    time.sleep(seconds)
    observed = observer.observe(agent_running=running)
    unseen = pods_before.intersection(Work.read(tree).pods)
    unseen -= {row["uid"] for row in observed["pods"]}
    cgroups = Cgroups(root + ROOT)
    without_threads = {
        uid_of_cgroup(pod) for pod in cgroups.of_pods() if cgroups.has_no_threads(pod)
    }
    return {**observed, "unseen_pods": sorted(unseen - without_threads)}


def require_all_seen(observed: ObservedWindow) -> None:
    if unseen := observed["unseen_pods"]:
        raise NodetuneError(
            f"cannot judge {len(unseen)} of the running pods, such as the one with UID {unseen[0]}",
            hint="a pod must be in the state of containerd or CRI-O, and under cgroup v2",
        )


def notes(observed: Observation) -> list[str]:
    """Return the lines that tell an operator of the problems in one observation."""
    found = []
    if observed["agent"] == "degraded":
        found.append("the agent is not attached over NRI, so ordering is not guaranteed")
    if (mode := observed["tier_mode"]) not in (None, RAISE):
        found.append(f"no weight is raised (mode {mode}): {observed['tier_mode_reason']}")
    for pod in observed["pods"]:
        name = f"{pod['namespace']}/{pod['name']}"
        if pod["gpu"] and pod["cpu_wait_percent"] >= _WAITING_PERCENT:
            found.append(
                f"the GPU pod {name} waits for CPU {pod['cpu_wait_percent']:.0f}% of the time"
            )
        if pod["far_from_gpus"]:
            found.append(f"the GPU pod {name} {pod['far_from_gpus']}")
        if pod["fix"]:
            found.append(f"{name} is {pod['protection']}: {pod['reason']}; {pod['fix']}")
    return found


def describe_placement(pod: PodPlace) -> str:
    """Return where a pod is kept and why, or nothing if the policy has no say in that."""
    if not (reason := pod["placement_reason"]):
        return ""
    has, wanted = (
        f"CPUs {cpus}" if cpus else "every shared CPU"
        for cpus in (pod["placement"], pod["wanted_placement"])
    )
    return f"{has}: {reason}" if has == wanted else f"{has}, and should have {wanted}: {reason}"


class Observer:
    """Measures pods over the time since the last `observe`. It is not thread-safe."""

    def __init__(self, root: str = "") -> None:
        self._root = root
        self._cgroups = Cgroups(root + ROOT)
        self._finder = listing.PodFinder(root)
        self._detector = ModeDetector(root)
        self._usage: dict[str, PodUsage] = {}
        self._policy_inputs: object = None

    def observe(self, *, agent_running: bool) -> Observation:
        plan, warnings = self._plan()
        rules = plan.profile.tiers if plan else Tiers()
        originals = Originals(self._root + paths.AGENT_ORIGINALS, self._root)
        status = self._with_unlisted_pods(self._agent_status(), rules) if agent_running else None
        pods = status.pods if status else self._finder.with_tiers(rules)
        live = {pod.cgroup: self._cgroups.read(pod.cgroup) for pod, _ in pods}
        weights = {key: originals.of(key, has).weight for key, has in live.items() if has}
        running = [
            PodState(pod, tier, weights[pod.cgroup])
            for pod, tier in pods
            if live[pod.cgroup] and self._cgroups.threads(pod.cgroup)
        ]
        runnable = re.search(r"(\d+)/\d+", files.read("/proc/loadavg"))
        present = self._cgroups.of_pods()
        stopping, starved = (status.stopping, status.starved_threads) if status else ([], {})
        inputs = (present, {pod.cgroup: tier for pod, tier in pods}, weights, stopping, starved)
        pods_changed, self._policy_inputs = inputs != self._policy_inputs, inputs
        warnings += [*(status.warnings if status else []), *originals.warnings]
        locality = Locality(plan.reserved if plan else CpuSet(), self._root)
        placed = {}
        if plan and plan.has_tiers and rules.places_pods:
            known = ((pod, tier, weights[pod.cgroup]) for pod, tier in pods if live[pod.cgroup])
            placed = locality.placements(known)
        rows = self._rows(
            running, status, plan.housekeeping if plan else CpuSet(), locality, placed
        )
        return {
            "agent": ("attached" if status.attached else "degraded") if status else "not running",
            "tier_mode": status.mode.name if status else None,
            "tier_mode_reason": status.mode.reason if status else None,
            "warnings": list(dict.fromkeys(warnings)),
            "runnable": int(runnable[1]) if runnable else 0,
            "pods": rows,
            "knows_shared_pool": locality.pool is not None,
            "pods_changed": pods_changed,
            "unidentified_pods": sorted(filter(self._cgroups.threads, present - live.keys())),
            # Pods with no thread yet are here too, since they count towards the others' weights.
            "tier_settings": {
                pod.cgroup: {
                    "name": f"{pod.namespace}/{pod.name}",
                    "tier": tier,
                    "qos": pod.qos,
                    "kubelet_weight": weights.get(pod.cgroup),
                    "live": live[pod.cgroup],
                    "resizing": bool(status and pod.cgroup in status.resizing),
                    "stopping": pod.cgroup in stopping,
                    "starved_threads": starved.get(pod.cgroup, 0),
                }
                for pod, tier in pods
                if self._cgroups.exists(pod.cgroup)
            },
        }

    def _place_of(
        self, subject: PodState, used_cpus: float, locality: Locality, due: Placement | None
    ) -> PodPlace:
        """Return where a pod is kept and why, and what of it is far from its GPUs."""
        pod = subject.pod
        has = self._cgroups.cpus(pod.cgroup)
        shared = locality.pool.cpus if locality.pool else locality.online
        kept = None if shared <= has or not has else has
        wanted = due.cpus if due and due.cpus and not shared <= due.cpus else None
        # Reading a batch thread's CPU can wait for as long as it is starved.
        is_busy = subject.tier != BATCH and used_cpus >= _BUSY_CPUS
        ran = self._usage[pod.cgroup].ran if is_busy else {}
        return {
            "placement": str(kept) if kept else None,
            "wanted_placement": str(wanted) if wanted else None,
            "placement_reason": due.reason if due else None,
            "far_from_gpus": locality.distance_warning(pod, ran),
        }

    def _plan(self) -> tuple[Plan | None, list[str]]:
        path = self._root + paths.PLAN
        try:
            return Plan.load(files.read(path)) if os.path.exists(path) else None, []
        except InputError as error:
            return None, [str(error)]

    def _agent_status(self) -> AgentStatus:
        if status := AgentStatus.load(files.read(self._root + paths.AGENT_STATUS)):
            return status
        attached = os.path.exists(self._root + paths.AGENT_ATTACHED)
        warning = f"{paths.AGENT_STATUS} is missing or damaged, so pods are listed from the runtime"
        return AgentStatus(attached, [], self._detector.detect(), warnings=[warning])

    def _with_unlisted_pods(self, status: AgentStatus, rules: Tiers) -> AgentStatus:
        listed = {pod.cgroup for pod, _ in status.pods}
        if self._cgroups.of_pods() <= listed:
            return status
        uids = frozenset(uid_of_cgroup(cgroup) or "" for cgroup in listed)
        return replace(status, pods=status.pods + self._finder.with_tiers(rules, uids))

    def _rows(
        self,
        running: list[PodState],
        status: AgentStatus | None,
        reserved: CpuSet,
        locality: Locality,
        placements: dict[str, Placement],
    ) -> list[ObservedPod]:
        pods = [each.pod for each in running]
        self._usage = {
            pod.cgroup: self._usage.get(pod.cgroup) or PodUsage(self._cgroups, pod.cgroup)
            for pod in pods
        }
        figures = {cgroup: usage.measure() for cgroup, usage in self._usage.items()}
        exclusive = self._exclusive(pods, reserved)
        placed = [
            each._replace(
                exclusive=each.pod.cgroup in exclusive,
                throttled=figures[each.pod.cgroup]["throttled_percent"] > 0,
            )
            for each in running
        ]
        rows: list[ObservedPod] = []
        cpus = len(online_cpus(self._root))
        for subject in placed:
            pod = subject.pod
            rating = _rating(subject, placed, status, cpus) if subject.tier == CRITICAL else None
            used_cpus = figures[pod.cgroup]["used_cpus"]
            rows.append(
                {
                    "uid": pod.uid,
                    "namespace": pod.namespace,
                    "name": pod.name,
                    "cgroup": pod.cgroup,
                    "qos": pod.qos,
                    "gpu": pod.has_gpu,
                    "tier": subject.tier,
                    "exclusive": subject.exclusive,
                    "warning": None,
                    "protection": rating.protection if rating else None,
                    "reason": rating.reason if rating else None,
                    "fix": rating.fix if rating else None,
                    **figures[pod.cgroup],
                    **self._place_of(subject, used_cpus, locality, placements.get(pod.cgroup)),
                }
            )
        return sorted(rows, key=lambda row: (row["namespace"], row["name"]))

    def _exclusive(self, pods: list[Pod], reserved: CpuSet) -> set[str]:
        """Return the cgroups of the Guaranteed pods that have CPUs to themselves."""
        given = {
            pod.cgroup: [
                cpus
                for group in self._cgroups.with_descendants(pod.cgroup)[1:]
                if (cpus := CpuSet.parse(files.read(f"{self._cgroups.root}/{group}/cpuset.cpus")))
            ]
            for pod in pods
        }
        shared = CpuSet.union(
            cpus for pod in pods if pod.qos != "Guaranteed" for cpus in given[pod.cgroup]
        )
        return {
            pod.cgroup
            for pod in pods
            if pod.qos == "Guaranteed"
            and any(not cpus & (shared | reserved) for cpus in given[pod.cgroup])
        }


def _rating(
    subject: PodState, pods: list[PodState], status: AgentStatus | None, cpus: int
) -> Rating:
    if files.read("/sys/kernel/sched_ext/state").strip() == "enabled":
        return Rating(UNPROTECTED, "a sched_ext scheduler ignores cgroup tiers", "unload it")
    if status is None:
        fix = "run `nodetune apply` with this node's `--profile`"
        return Rating(UNPROTECTED, "the tier agent is not running", fix)
    return rate(subject, pods, status.mode.name, cpus)
