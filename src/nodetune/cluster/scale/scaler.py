"""The scale signal of a live workload, for the HPA and for KEDA."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from http import HTTPStatus
from statistics import fmean
from typing import TypedDict

from aiohttp.web import HTTPBadRequest, HTTPNotFound

from nodetune.cluster.cache import Cache
from nodetune.cluster.objects import ApiPod
from nodetune.cluster.scale import scaling
from nodetune.cluster.scale.queues import Queues, Workload
from nodetune.cluster.scale.scaling import STEP_S, STEPS, LastRise, Load, Signal
from nodetune.cluster.telemetry import Telemetry
from nodetune.cluster.usage import PodGpuUsage, UsageSpan, average, other_bottleneck
from nodetune.kube.client import Client
from nodetune.kube.errors import asking
from nodetune.kube.resources import DEPLOYMENTS, STATEFUL_SETS, Raw
from nodetune.model.documents import VERSION
from nodetune.node.gpu.diagnosis.diagnosing import CPU_STARVED

METRICS_API, METRIC = "external.metrics.k8s.io/v1beta1", "gpu-wanted-replicas"
KINDS = {"deployment": DEPLOYMENTS, "statefulset": STATEFUL_SETS}
DISCOVERY = {
    "kind": "APIResourceList",
    "apiVersion": "v1",
    "groupVersion": METRICS_API,
    "resources": [
        {
            "name": METRIC,
            "singularName": "",
            "namespaced": True,
            "kind": "ExternalMetricValueList",
            "verbs": ["get"],
        }
    ],
}
_DIAGNOSED_S, _KEPT_S = 180, (STEPS + 4) * STEP_S

Replica = tuple[ApiPod, list[UsageSpan]]


class ScaleReport(TypedDict):
    """The answer to `GET /scale`."""

    version: int
    replicas: int
    reason: str


class Scaler:
    def __init__(
        self, client: Client, cache: Cache, telemetry: Telemetry, queues: Queues, wait_s: float
    ) -> None:
        self._client, self._cache, self._telemetry = client, cache, telemetry
        self._queues, self._wait_s, self._lock = queues, wait_s, threading.Lock()
        self._rises: dict[Workload, tuple[LastRise, float]] = {}  # and the last step that it took

    def signal(self, namespace: str, kind: str, name: str) -> Signal:
        asked, workload = self._asked(namespace, kind, name), (namespace, f"{kind}/{name}")
        if not self._cache.pods.fresh:
            return Signal(asked, "the cache is stale")
        pods = [p for p in self._cache.pods.all() if (p.namespace, p.owner) == workload]
        ready = [(p, self._telemetry.spans(p, _KEPT_S)) for p in pods if p.serving]
        end = min((spans[-1].end_s for _, spans in ready if spans), default=0)
        verdicts = Counter(
            other_bottleneck([span for span in spans if span.end_s > end - _DIAGNOSED_S])
            for _, spans in ready
        )
        elsewhere = next(filter(None, verdicts), None) if 2 * verdicts[None] <= len(ready) else None
        if history := self._queues.of(workload):
            wanted = history.signal(time.time(), asked, self._wait_s)
            if wanted.replicas > asked and elsewhere == CPU_STARVED:
                return Signal(asked, f"it is {elsewhere}, which more GPUs would not cure")
            return wanted
        if end < time.time() - self._telemetry.fresh_s:
            return Signal(asked, "there are no fresh samples")
        replicas = self._replicas().get(workload, [])
        former = self._former(replicas, _KEPT_S)
        loads = [_load(ready, former, end - back * STEP_S) for back in reversed(range(STEPS))]
        rise = self._follow(workload, replicas)
        return scaling.signal(loads, asked, len(ready), elsewhere, rise.unlowered_percent)

    def observe(self) -> None:
        """Follow every workload, so that a process that was not asked knows of each rise too."""
        workloads = self._replicas()
        for workload, replicas in workloads.items():
            self._follow(workload, replicas)
        with self._lock:
            self._rises = {key: kept for key, kept in self._rises.items() if key in workloads}

    def _follow(self, workload: Workload, replicas: list[tuple[ApiPod, PodGpuUsage]]) -> LastRise:
        with self._lock:
            rise, at = self._rises.get(workload) or (LastRise(), 0)
            at = max(at, time.time() - _KEPT_S)
            ready = [(pod, usage.since(at)) for pod, usage in replicas if self._is_serving(pod)]
            former = self._former(replicas, time.time() - at)
            end = min((spans[-1].end_s for _, spans in ready if spans), default=0)
            while at + STEP_S <= end:
                at += STEP_S
                rise.add(_load(ready, former, at))
            self._rises[workload] = rise, at
            return rise

    def _replicas(self) -> dict[Workload, list[tuple[ApiPod, PodGpuUsage]]]:
        found = defaultdict(list)
        for pod, usage in self._telemetry.replicas.values():
            if pod.owner.partition("/")[0] in KINDS:
                found[pod.namespace, pod.owner].append((pod, usage))
        return found

    def _former(self, replicas: list[tuple[ApiPod, PodGpuUsage]], seconds: float) -> list[Replica]:
        since = time.time() - seconds
        return [(pod, usage.since(since)) for pod, usage in replicas if not self._is_serving(pod)]

    def _is_serving(self, pod: ApiPod) -> bool:
        present = self._cache.pods.items.get(pod.uid)
        return bool(present and present.serving)

    def report(self, query: object, namespace: str, kind: str, name: str) -> ScaleReport:
        wanted = self.signal(namespace, kind, name)
        return ScaleReport(version=VERSION, replicas=wanted.replicas, reason=wanted.reason)

    def external_metric(self, query: Mapping[str, str], namespace: str) -> Raw:
        """Answer the HPA with an ExternalMetricValueList."""
        selector = query.get("labelSelector", "")
        kind, _, name = selector.replace("==", "=").partition("=")
        if kind not in KINDS or not name.replace("-", "").replace(".", "").isalnum():
            raise HTTPBadRequest(
                text=f"select a {' or '.join(KINDS)} by name, not {selector!r:.60}"
            )
        item = {
            "metricName": METRIC,
            "metricLabels": {kind: name},
            "timestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
            "value": str(self.signal(namespace, kind, name).replicas),
        }
        return {
            "kind": "ExternalMetricValueList",
            "apiVersion": METRICS_API,
            "metadata": {},
            "items": [item],
        }

    def _asked(self, namespace: str, kind: str, name: str) -> int:
        # Counting its pods would count a rolling update's surge, and scale up by that each time.
        to = f"read the scale of {kind} {namespace}/{name}"
        with asking(to, ignoring=[HTTPStatus.NOT_FOUND]):
            return self._client.replicas(KINDS[kind], name, namespace)
        raise HTTPNotFound(text=f"there is no {kind} {namespace}/{name}")


def _load(ready: Sequence[Replica], former: Sequence[Replica], end_s: float) -> Load | None:
    """Return one step's load, or None if a pod that was and still is ready went unmeasured."""
    start_s = end_s - STEP_S
    present, gone = (
        [_within(spans, start_s, end_s) for pod, spans in pods if (pod.ready_s or 0) <= start_s]
        for pods in (ready, former)
    )
    measured = [spans for spans in present + gone if spans]
    if not (measured and all(present)):
        return None
    total = sum(average(spans, "gpu_busy") for spans in measured)
    return Load(total, len(measured), fmean(average(spans, "activity") for spans in measured))


def _within(spans: list[UsageSpan], start_s: float, end_s: float) -> list[UsageSpan]:
    return [
        span._replace(start_s=max(span.start_s, start_s), end_s=min(span.end_s, end_s))
        for span in spans
        if span.start_s < end_s and span.end_s > start_s
    ]
