"""Where samples come from: the nodes' own samplers, or dcgm-exporter through Prometheus."""

import bisect
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from nodetune.cluster import report_schema
from nodetune.cluster.fetching import BAD_ANSWER, DEADLINE_S, Fetcher, cause_of, url_of
from nodetune.cluster.objects import ApiNode, ApiPod
from nodetune.cluster.report_schema import Amount
from nodetune.model.errors import InputError
from nodetune.model.gpu import Gpu, GpuPod, Sample

_VIDEO = {"encoder_busy": "DCGM_FI_DEV_ENC_UTIL", "decoder_busy": "DCGM_FI_DEV_DEC_UTIL"}
_UTILIZATION = "DCGM_FI_DEV_GPU_UTIL"
# Our agent's counter, or else cAdvisor's; and the factor to the column's unit.
_CPU_RATES = {
    "cpu_wait": (
        "nodetune_pod_cpu_wait_seconds_total",
        "container_pressure_cpu_waiting_seconds_total",
        100,
    ),
    "cpu_cores": ("nodetune_pod_cpu_seconds_total", "container_cpu_usage_seconds_total", 1),
}
Points = list[tuple[float, float]]

log = logging.getLogger(__name__)


class NodeReading(NamedTuple):
    node: str
    gpus: list[Gpu]
    offset_s: float  # our clock less the source's


class _Series(BaseModel):
    metric: dict[str, str]
    values: list[tuple[Amount, float]] = Field(fail_fast=True)


class _Result(BaseModel):
    result: list[_Series] = Field(fail_fast=True)


class _PrometheusAnswer(BaseModel):
    data: _Result


class _Source:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._read_at: dict[str, float] = {}
        self.silent: set[str] = set()

    def forget_all_but(self, nodes: set[str]) -> None:
        self._read_at = {name: at for name, at in self._read_at.items() if name in nodes}

    def _record_failure(self, name: str, cause: str) -> None:
        if name not in self.silent:
            self.silent.add(name)
            log.warning("no samples from %s: %s", name, cause)


class NodeSamplers(_Source):
    period_s = 1.0
    _BACKFILL_S = 420

    def __init__(
        self,
        port: int,
        token_file: Path | None,
        ca_file: Path | None = None,
        server_name: str | None = None,
    ) -> None:
        super().__init__(Fetcher(token_file, ca_file=ca_file, server_name=server_name))
        self._scheme, self._port = "https" if ca_file else "http", port

    def require_private(self, nodes: Iterable[ApiNode]) -> None:
        """Refuse a cluster to whose nodes the token could not be sent."""
        for node in nodes:
            if node.address and self._fetcher.would_expose_token(self._url(node.address)):
                raise InputError(
                    f"the token would go to the Node {node.name} in clear text",
                    hint="serve TLS on the nodes, and give their CA with --node-ca",
                )

    def _url(self, address: str) -> str:
        return url_of(self._scheme, address, self._port, "/samples")

    def read(
        self, nodes: Mapping[str, tuple[ApiNode, Sequence[ApiPod]]], window_s: float
    ) -> Iterator[NodeReading]:
        for name, pending in self._fetcher.get_all(self._requests(nodes)):
            try:
                answer = pending.result()
                gpus, now_s = report_schema.parse(answer.body)
            except BAD_ANSWER as error:
                self._record_failure(name, cause_of(error))
                continue
            self.silent.discard(name)
            self._read_at[name] = answer.time_s
            yield NodeReading(name, gpus, answer.time_s - now_s)

    def forget_all_but(self, nodes: set[str]) -> None:
        super().forget_all_but(nodes)
        self.silent &= nodes

    def _requests(
        self, nodes: Mapping[str, tuple[ApiNode, Sequence[ApiPod]]]
    ) -> Iterator[tuple[str, str, dict[str, float]]]:
        for name, (node, _) in nodes.items():
            if node.address:
                unread_s = time.time() - self._read_at.get(name, 0) + DEADLINE_S
                url = self._url(node.address)
                yield name, url, {"seconds": round(min(self._BACKFILL_S, unread_s))}
            else:
                self._record_failure(name, "its Node has no InternalIP")


class Prometheus(_Source):
    def __init__(self, url: str, scrape_s: float, token_file: Path | None) -> None:
        super().__init__(Fetcher(token_file, proxied=True, deadline_s=60, limit_mib=256))
        self._url, self.period_s = url.rstrip("/"), scrape_s

    def read(
        self, nodes: Mapping[str, tuple[ApiNode, Sequence[ApiPod]]], window_s: float
    ) -> Iterator[NodeReading]:
        now = time.time()
        earliest = min((self._read_at.get(name, 0) for name in nodes), default=now)
        seconds = round(min(window_s, now - earliest) + 3 * self.period_s)
        pods = {(pod.namespace, pod.name): pod for _, pods in nodes.values() for pod in pods}
        try:
            rates = {column: self._rates(column, now, seconds) for column in _CPU_RATES}
            video = {
                column: {_holding(s): dict(s.values) for s in self._samples(name, now, seconds)}
                for column, name in _VIDEO.items()
            }
            gpus: dict[str, list[Gpu]] = defaultdict(list)
            for found in self._samples(_UTILIZATION, now, seconds):
                if pod := pods.get(key := _pod_of(found.metric)):
                    own = {column: of_pods.get(key, []) for column, of_pods in rates.items()}
                    engines = {column: of.get(_holding(found), {}) for column, of in video.items()}
                    gpus[pod.node].append(self._gpu(found, pod, own, engines))
        except BAD_ANSWER as error:
            self._record_failure("Prometheus", cause_of(error))
            return
        self.silent.discard("Prometheus")
        self._read_at |= dict.fromkeys(nodes, now)
        yield from (NodeReading(node, _merged(found), 0) for node, found in gpus.items())

    def _gpu(
        self,
        found: _Series,
        pod: ApiPod,
        rates: dict[str, Points],
        engines: dict[str, dict[float, float]],
    ) -> Gpu:
        # A name outlives its pod, so earlier samples may be another's.
        holder = GpuPod(pod.uid, pod.namespace, pod.name, "", None, pod.scheduled_s or time.time())
        samples = []
        for at, busy in found.values:
            percents = {"gpu_busy": busy, **{c: of[at] for c, of in engines.items() if at in of}}
            columns: dict[str, Any] = {c: self._near(points, at) for c, points in rates.items()}
            if all(0 <= percent <= 100 for percent in percents.values()):
                columns |= percents
            samples.append(Sample(at, **columns))
        return Gpu(found.metric["UUID"], pods=[holder], samples=samples)

    def _near(self, points: Points, time_s: float) -> float | None:
        at = bisect.bisect_left(points, (time_s, 0))
        return points[at][1] if points[at:] and points[at][0] - time_s <= self.period_s else None

    def _samples(self, metric: str, now: float, seconds: int) -> list[_Series]:
        """Return the samples themselves, since a query at steps would paper over the holes."""
        return self._query("query", query=f"{metric}[{seconds}s]", time=now)

    def _rates(self, column: str, now: float, seconds: int) -> dict[tuple[str, str], Points]:
        *counters, factor = _CPU_RATES[column]
        rates = " or ".join(f"rate({name}[{round(4 * self.period_s)}s])" for name in counters)
        query = f"{factor} * max by (namespace, pod, exported_namespace, exported_pod) ({rates})"
        steps = seconds // self.period_s + 1
        span = {"start": now - steps * self.period_s, "end": now + 0.01, "step": self.period_s}
        return {
            _pod_of(found.metric): [(at, rate) for at, rate in found.values if 0 <= rate < 1e12]
            for found in self._query("query_range", query=query, **span)
        }

    def _query(self, kind: str, **query: str | float) -> list[_Series]:
        answer = self._fetcher.get(f"{self._url}/api/v1/{kind}", **query).result()
        return _PrometheusAnswer.model_validate_json(answer.body).data.result


def _holding(series: _Series) -> frozenset[tuple[str, str]]:
    """Return the labels that one GPU's series share while one pod holds it."""
    return frozenset(pair for pair in series.metric.items() if pair[0] != "__name__")


def _pod_of(labels: Mapping[str, str]) -> tuple[str, str]:
    """Return a series' namespace and pod. Prometheus prefixes labels that clash with its own."""
    prefix = "exported_" if "exported_pod" in labels else ""
    namespace = labels.get(f"{prefix}namespace") or labels.get("namespace", "")
    return namespace, labels.get(f"{prefix}pod", "")


def _merged(gpus: list[Gpu]) -> list[Gpu]:
    """Join the series of one GPU and pod, which split when the exporter restarts."""
    merged: dict[tuple[str, str], Gpu] = {}
    for gpu in gpus:
        if (first := merged.setdefault((gpu.uuid, gpu.pods[0].uid), gpu)) is not gpu:
            first.samples += gpu.samples
    return list(merged.values())
