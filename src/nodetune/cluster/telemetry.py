"""Each GPU pod's usage, kept up to date from a source."""

import time
from collections.abc import Callable, Iterable

from nodetune.cluster.cache import Cache
from nodetune.cluster.objects import ApiPod
from nodetune.cluster.scale import scaling
from nodetune.cluster.sources import NodeReading, NodeSamplers, Prometheus
from nodetune.cluster.usage import PodGpuUsage, UsageSpan

_SCALING_S = (scaling.STEPS + 4) * scaling.STEP_S


class Telemetry:
    def __init__(self, cache: Cache, source: NodeSamplers | Prometheus, interval_s: float) -> None:
        self._cache, self.source = cache, source
        self.fresh_s = 2 * (source.period_s + interval_s) + 5
        self.usage: dict[str, PodGpuUsage] = {}
        self._unanswered: set[str] = set()
        # Pods that are ready, or lately were. Forgetting one's load would scale down again.
        self.replicas: dict[str, tuple[ApiPod, PodGpuUsage]] = {}
        self.on_reading: Callable[[NodeReading, dict[str, list[UsageSpan]]], None] = lambda *_: None

    def poll_all(self) -> None:
        pods = [pod for pod in self._cache.gpu_pods() if pod.node]
        self.usage = {pod.uid: self.usage.get(pod.uid) or PodGpuUsage() for pod in pods}
        lately = time.time() - _SCALING_S
        self.replicas = {
            **{uid: was for uid, was in self.replicas.items() if was[1].last_s > lately},
            **{pod.uid: (pod, self.usage[pod.uid]) for pod in pods if pod.ready_s},
        }
        self.source.forget_all_but(nodes := {pod.node for pod in pods})
        self._unanswered &= nodes
        self.poll(nodes)

    def poll(self, names: Iterable[str]) -> set[str]:
        """Fetch new samples from these nodes, and return those that answered."""
        nodes = {
            name: (node, [pod for pod in self._cache.pods_on(name) if pod.uid in self.usage])
            for name in names
            if (node := self._cache.nodes.items.get(name))
        }
        windows = [self._kept_s(pod) for _, pods in nodes.values() for pod in pods]
        answered = set()
        for reading in self.source.read(nodes, max(windows, default=0)):
            # A node is believed only about its own pods.
            self.on_reading(
                reading, {p.uid: self._add_samples(p, reading) for p in nodes[reading.node][1]}
            )
            answered.add(reading.node)
        self._unanswered = (self._unanswered | nodes.keys()) - answered
        return answered

    def is_measured(self, pod: ApiPod) -> bool:
        """Return whether its node last answered well, and with a number for each of its GPUs."""
        usage = self.usage.get(pod.uid)
        return bool(usage and usage.latest_is_known) and pod.node not in self._unanswered

    def spans(self, pod: ApiPod, seconds: float) -> list[UsageSpan]:
        usage = self.usage.get(pod.uid)
        return usage.since(time.time() - seconds - self.fresh_s) if usage else []

    def _add_samples(self, pod: ApiPod, reading: NodeReading) -> list[UsageSpan]:
        usage = self.usage[pod.uid]
        usage.forget_before(time.time() - self._kept_s(pod))
        gpus = [gpu for gpu in reading.gpus if any(held.uid == pod.uid for held in gpu.pods)]
        return usage.take(pod.uid, gpus, reading.offset_s, self.source.period_s) if gpus else []

    def _kept_s(self, pod: ApiPod) -> float:
        policy = self._cache.policy_of(pod)
        return max(_SCALING_S, policy.window_s if policy else 0) + self.fresh_s
