"""Evicts idle GPU pods to make room for pods that cannot be scheduled."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from http import HTTPStatus
from typing import TypedDict

from nodetune.cluster.cache import Cache
from nodetune.cluster.objects import ApiNode, ApiPod, terms_of
from nodetune.cluster.reclaim import idleness, victims
from nodetune.cluster.reclaim.record import ANNOTATION, LEASE, Record
from nodetune.cluster.reclaim.victims import Choice
from nodetune.cluster.telemetry import Telemetry
from nodetune.kube.client import Client
from nodetune.kube.errors import asking
from nodetune.kube.resources import EVENTS, LEASES, VOLUME_CLAIMS, VOLUMES, Raw
from nodetune.model.errors import NodetuneError

# Shorter quiet periods are not counted as idle GPU-hours.
_SHORTEST_QUIET_S = 600
# A choice that was confirmed longer ago than this is not acted on.
_CONFIRMED_S = 20

log = logging.getLogger(__name__)


class PodIdleness(TypedDict):
    idle: bool
    reason: str | None  # why it is not
    idle_gpu_hours: float


class ReclaimReport(TypedDict):
    """The last cycle, as `GET /reclaim` gives it. A pod's key is its namespace and name."""

    dry_run: bool
    idle_gpu_hours: float
    pods: dict[str, PodIdleness]
    waiting: dict[str, str]  # what was done for each pod, or why nothing was


class Reclaimer:
    def __init__(
        self,
        client: Client,
        cache: Cache,
        telemetry: Telemetry,
        namespace: str,
        cooldown_s: float,
        *,
        evicts: bool,
    ) -> None:
        self._client, self._cache, self._telemetry = client, cache, telemetry
        self._namespace, self._cooldown_s, self._evicts = namespace, cooldown_s, evicts
        self.report = self._report([], {}, {})
        self.evictions = 0

    def cycle(self) -> None:
        pods = self._cache.gpu_pods()
        kept = {
            pod.uid: self._why_not_idle(pod) for pod in pods if pod.node and not pod.terminating
        }
        # Which claims a freed device would satisfy is known only to the scheduler.
        evictable = {p.uid for p in pods if kept.get(p.uid, "") is None and not p.claimed_gpus}
        waiting = [pod for pod in pods if pod.waiting]
        record, reasons, tried = self._cache.record, {}, set()
        for preemptor in sorted(waiting, key=lambda pod: -pod.priority):
            reason = self._why_blocked(preemptor, record)
            # Pods of one workload get the same answer, and a Job can have thousands.
            if not reason and evictable and preemptor.workload not in tried:
                tried.add(preemptor.workload)
                try:
                    reason, record = self._reclaim_for(preemptor, evictable, record)
                except NodetuneError as error:
                    reason = str(error)
            reasons[str(preemptor)] = reason or "no set of idle pods makes room for it"
        for name, reason in reasons.items():
            if reason != self.report["waiting"].get(name):
                log.info("%s: %s", name, reason)
        self.report = self._report([pod for pod in pods if pod.uid in kept], kept, reasons)

    def _why_not_idle(self, pod: ApiPod) -> str | None:
        policy = self._cache.policy_of(pod)
        spans = (
            self._telemetry.spans(pod, max(policy.window_s, idleness.DIAGNOSED_S)) if policy else []
        )
        reason = idleness.why_not_idle(pod, policy, spans, time.time(), self._telemetry.fresh_s)
        if reason or self._telemetry.is_measured(pod):
            return reason
        return "unmeasured: its latest sample is missing, or is not a number"

    def _why_blocked(self, preemptor: ApiPod, record: Record) -> str | None:
        now, unmodelled = time.time(), " and ".join(preemptor.unmodelled)
        stale = ", ".join(self._cache.stale)
        obstacles = {
            f"the cache is stale: the watch on {stale} is down": stale,
            "its preemptionPolicy is Never": not preemptor.may_preempt,
            "the scheduler is preempting for it": preemptor.nominated_node,
            f"its fit cannot be judged: it has {unmodelled}": unmodelled,
            "GPUs are being freed for it": any(h.uid == preemptor.uid for h in record.holding(now)),
            "its workload was itself idle": record.reclaimed.get(preemptor.workload, 0) > now,
            "the cooldown has yet to pass": now < record.evicted_s + self._cooldown_s,
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    def _reclaim_for(
        self, preemptor: ApiPod, idle: set[str], record: Record
    ) -> tuple[str | None, Record]:
        placed = self._with_volumes(preemptor)
        if placed is None:
            return "its fit cannot be judged: a volume claim is not bound", record
        nodes = [(node, self._cache.pods_on(node.name)) for node in self._cache.nodes.all()]
        choice = self._choose(placed, nodes, idle, record)
        if choice is None:
            return None, record
        if not self._evicts:
            return f"would evict {choice}", record
        # The Lease is read before the validation and written after it, so only one replica wins.
        deadline, lease = time.monotonic() + _CONFIRMED_S, self._lease()
        record = Record.read(lease)
        if reason := self._why_blocked(preemptor, record):
            return reason, record
        if not self._revalidate(choice, record) or time.monotonic() > deadline:
            return "things changed as it was being served", record
        policies = filter(None, map(self._cache.policy_of, choice.victims))
        claimed = record.after(choice, time.time(), max((p.idle_s for p in policies), default=0))
        if not self._claim(lease, claimed):
            return "another replica is reclaiming", replace(record, evicted_s=time.time())
        return self._evict(choice, deadline), claimed

    def _choose(
        self,
        preemptor: ApiPod,
        nodes: Iterable[tuple[ApiNode, Sequence[ApiPod]]],
        idle: set[str],
        record: Record,
    ) -> Choice | None:
        def evictable(pod: ApiPod) -> bool:
            policy = self._cache.policy_of(pod) if pod.uid in idle else None
            return bool(policy and idleness.may_evict(preemptor, pod, policy, time.time()))

        coming = self._cache.expected(record)
        occupied = ((node, [*pods, *coming.get(node.name, [])]) for node, pods in nodes)
        return victims.choose(preemptor, occupied, evictable, self._cache.budgets.all())

    def _revalidate(self, choice: Choice, record: Record) -> bool:
        """Check the choice against the API server and new samples, as the cache can be stale."""
        preemptor, cache = choice.preemptor, self._cache
        if not self._telemetry.poll([choice.node]):
            return False
        nodes = cache.nodes.fetch(f"metadata.name={choice.node}")
        pods = cache.pods.fetch(f"spec.nodeName={choice.node}")
        waiting = cache.pods.fetch(
            f"metadata.namespace={preemptor.namespace},metadata.name={preemptor.name}"
        )
        if not any(p.uid == preemptor.uid and p.waiting and not p.nominated_node for p in waiting):
            return False
        for pod in choice.victims:
            policies = cache.policies.fetch(f"metadata.name={pod.priority_class}")
            budgets = cache.budgets.fetch(f"metadata.namespace={pod.namespace}")
            if cache.policy_of(pod) not in policies:
                return False
            if not all(budget.permits(choice.victims) for budget in budgets):
                return False
        chosen = {pod.uid for pod in choice.victims}
        idle = {pod.uid for pod in pods if pod.uid in chosen and self._why_not_idle(pod) is None}
        again = self._choose(
            preemptor, [(n, pods) for n in nodes if n.name == choice.node], idle, record
        )
        return again is not None and {pod.uid for pod in again.victims} == chosen

    def _with_volumes(self, pod: ApiPod) -> ApiPod | None:
        """Add the node affinity of the pod's volumes. Return None if a claim is unbound."""
        with asking(f"read the volumes of {pod}", ignoring=[HTTPStatus.NOT_FOUND]):
            for name in pod.volume_claims:
                claim = self._client.get(VOLUME_CLAIMS, name, pod.namespace)
                if not (bound := claim["spec"].get("volumeName")):
                    return None
                volume = self._client.get(VOLUMES, bound)
                reach = terms_of((volume["spec"].get("nodeAffinity") or {}).get("required"))
                pod = replace(pod, terms=tuple(own + more for own in pod.terms for more in reach))
            return pod
        return None

    def _lease(self) -> Raw:
        with asking(f"read the Lease {self._namespace}/{LEASE}, which `cluster manifests` has"):
            return self._client.get(LEASES, LEASE, self._namespace)

    def _claim(self, lease: Raw, record: Record) -> bool:
        annotations = {**lease["metadata"].get("annotations", {}), ANNOTATION: record.dump()}
        changed = {**lease, "metadata": {**lease["metadata"], "annotations": annotations}}
        with asking(f"write the Lease {LEASE}", ignoring=[HTTPStatus.CONFLICT]):
            self._client.replace(LEASES, changed)
            return True
        return False

    def _evict(self, choice: Choice, deadline: float) -> str:
        if self._cache.stale or time.monotonic() > deadline:
            return "the API server was too slow to confirm the choice"
        for pod in choice.victims:
            if refusal := self._client.evict(pod.namespace, pod.name, pod.uid):
                return f"the eviction of {pod} was refused: {refusal}"
            self.evictions += 1
            # Tenants can read their own Events, so none names another's pod.
            self._event(
                pod, "IdleGpuReclaimed", "Evicted: its GPUs were idle, and another pod needs them"
            )
        self._event(choice.preemptor, "IdleGpuFreed", f"Idle GPUs are being freed on {choice.node}")
        return f"evicted {choice}"

    def _event(self, pod: ApiPod, reason: str, message: str) -> None:
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        event = {
            "metadata": {"generateName": f"{pod.name[:200]}-", "namespace": pod.namespace},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": "Pod",
                "namespace": pod.namespace,
                "name": pod.name,
                "uid": pod.uid,
            },
            "reason": reason,
            "message": message,
            "type": "Normal",
            "source": {"component": "nodetune"},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        try:
            with asking(f"record an Event for {pod}"):
                self._client.create(EVENTS, event, pod.namespace)
        except NodetuneError as error:  # the rest of the set must still go
            log.warning("%s", error)

    def _report(
        self, pods: list[ApiPod], kept: dict[str, str | None], waiting: dict[str, str]
    ) -> ReclaimReport:
        rows: dict[str, PodIdleness] = {}
        for pod in pods:
            reason, hours = kept[pod.uid], self._hours(pod, kept[pod.uid])
            rows[str(pod)] = {"idle": reason is None, "reason": reason, "idle_gpu_hours": hours}
        hours = round(sum(row["idle_gpu_hours"] for row in rows.values()), 3)
        return ReclaimReport(
            dry_run=not self._evicts, idle_gpu_hours=hours, pods=rows, waiting=waiting
        )

    def _hours(self, pod: ApiPod, kept: str | None) -> float:
        """Return the GPU-hours of the pod's present quiet period, whatever its class."""
        usage, spans = self._telemetry.usage.get(pod.uid), self._telemetry.spans(pod, 0)
        if not (usage and usage.quiet_since_s and spans):
            return 0
        seconds = spans[-1].end_s - usage.quiet_since_s
        counts = seconds >= _SHORTEST_QUIET_S or not kept
        return round(pod.gpus * seconds / 3600, 3) if counts else 0
