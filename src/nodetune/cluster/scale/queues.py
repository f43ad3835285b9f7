"""Reads the queues that inference servers publish as Prometheus metrics."""

import logging
import math
import re
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from nodetune.cluster.cache import Cache
from nodetune.cluster.fetching import BAD_ANSWER, Fetcher, cause_of, url_of
from nodetune.cluster.objects import ApiPod
from nodetune.cluster.report_schema import Amount
from nodetune.cluster.scale.queueing import PERIOD_S, Queue, QueueHistory

Workload = tuple[str, str]  # a namespace, and an owner such as deployment/NAME
_ASKED_KEPT_S, _SEARCH_AGAIN_S, _MOST_SERIES = 3600, 60, 10_000


class _Metrics(NamedTuple):
    waiting: str
    running: str
    finished: str


# vLLM comes before Triton, which can run it, and then does not see its queue.
_SERVERS = (
    _Metrics(
        "vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:request_success_total"
    ),
    _Metrics("tgi_queue_size", "tgi_batch_current_size", "tgi_request_success"),
    _Metrics("nv_inference_pending_request_count", "", "nv_inference_request_success"),
)
_NAMES = "|".join(name for server in _SERVERS for name in server if name)
_LINE = re.compile(rf"^(?:{_NAMES})[{{ \t].*", re.MULTILINE)
_AMOUNTS = TypeAdapter(list[Amount])

log = logging.getLogger(__name__)


def parse(body: bytes, time_s: float) -> Queue | None:
    """Return the sums over a server's models and engines, or None if it publishes no queue."""
    # A server has thousands of other series, and the parser is slow.
    lines = _LINE.findall(body.decode(errors="replace"))
    if len(lines) > _MOST_SERIES or any(len(line) > 4096 for line in lines):
        raise ValueError("its queue has too many series, or too long a one")
    values: dict[str, list[float]] = {}
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            values.setdefault(sample.name, []).append(sample.value)
    for server in _SERVERS:
        if server.waiting in values:
            waiting, running, finished = (
                sum(_AMOUNTS.validate_python(values.get(name, []))) for name in server
            )
            return Queue(time_s, waiting, running, finished if server.finished in values else None)
    return None


class Queues:
    """Reads the pods of each workload whose signal has been asked for, and of no other."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._fetcher, self._lock = cache, Fetcher(), threading.Lock()
        self._histories: dict[Workload, QueueHistory] = {}
        self._asked_s: dict[Workload, float] = {}
        self._ports: dict[str, int] = {}  # where each pod has a queue
        self._searched_s: dict[str, float] = {}
        self._failing: set[str] = set()

    def start(self) -> None:
        threading.Thread(target=self._follow, daemon=True).start()

    def of(self, workload: Workload) -> QueueHistory | None:
        """Return a workload's history, or None if its pods publish no queue."""
        self._asked_s[workload] = time.monotonic()
        if workload not in self._histories:
            # Read at once, or the first answer would go by utilization.
            self.poll([workload])
        history = self._histories[workload]
        return history if history.offered else None

    def poll(self, workloads: Iterable[Workload]) -> None:
        with self._lock:
            ready: dict[Workload, list[ApiPod]] = {workload: [] for workload in workloads}
            for pod in self._cache.pods.all():
                if pod.serving and (pod.namespace, pod.owner) in ready:
                    ready[pod.namespace, pod.owner].append(pod)
            queues = self._read([pod for pods in ready.values() for pod in pods])
            for workload, pods in ready.items():
                history = self._histories.get(workload) or QueueHistory()
                history.add(time.time(), {pod.uid: queues.get(pod.uid) for pod in pods})
                self._histories[workload] = history

    def _follow(self) -> None:
        while True:
            due = time.monotonic() + PERIOD_S
            try:
                self._forget()
                self.poll(list(self._histories))
            except Exception:
                log.exception("cannot read the servers' queues")
            time.sleep(max(1, due - time.monotonic()))

    def _forget(self) -> None:
        with self._lock:
            for workload, asked_s in list(self._asked_s.items()):
                if time.monotonic() - asked_s > _ASKED_KEPT_S:
                    del self._asked_s[workload]
                    self._histories.pop(workload, None)
            for uid in [uid for uid in self._searched_s if uid not in self._cache.pods.items]:
                del self._searched_s[uid]
                self._ports.pop(uid, None)
                self._failing.discard(uid)

    def _read(self, pods: list[ApiPod]) -> dict[str, Queue]:
        requests = [
            ((pod, port), url_of("http", pod.address, port, "/metrics"), dict[str, str | float]())
            for pod in pods
            for port in self._ports_to_try(pod)
        ]
        queues = {}
        for (pod, port), pending in self._fetcher.get_all(requests):
            try:
                if queue := parse(*pending.result()):
                    queues[pod.uid], self._ports[pod.uid] = queue, port
                    self._failing.discard(pod.uid)
            except BAD_ANSWER as error:
                # Most ports serve something else, so only one that had a queue is a failure.
                if self._ports.get(pod.uid) == port and pod.uid not in self._failing:
                    self._failing.add(pod.uid)
                    log.warning("no queue from %s: %s", pod, cause_of(error))
        return queues

    def _ports_to_try(self, pod: ApiPod) -> tuple[int, ...]:
        if pod.uid in self._ports:
            return (self._ports[pod.uid],)
        now = time.monotonic()
        if not pod.address or now - self._searched_s.get(pod.uid, -math.inf) < _SEARCH_AGAIN_S:
            return ()
        self._searched_s[pod.uid] = now
        return pod.metrics_ports
