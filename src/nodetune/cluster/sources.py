"""Where samples come from: the nodes' own samplers, or dcgm-exporter through Prometheus."""

import bisect
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx2

from nodetune.cluster.objects import MALFORMED, Node, Pod
from nodetune.errors import InputError, failing_as
from nodetune.model import documents
from nodetune.model.gpu import Gpu, GpuPod, Sample, read_gpus

_TIMEOUT_S, _AT_ONCE, _NODES_A_SECOND = 5, 32, 200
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
_BAD_ANSWER = (httpx2.HTTPError, httpx2.InvalidURL, InputError, IndexError, *MALFORMED)

log = logging.getLogger(__name__)


class Reading(NamedTuple):
    node: str
    gpus: list[Gpu]
    offset_s: float  # our clock less the source's


class _Source:
    def __init__(self, token_file: Path | None, *, proxied: bool) -> None:
        self._token_file = token_file
        limits = httpx2.Limits(max_connections=_AT_ONCE, max_keepalive_connections=0)
        self._http = httpx2.Client(timeout=_TIMEOUT_S, trust_env=proxied, limits=limits)
        self._read_at: dict[str, float] = {}
        self.silent: set[str] = set()

    def forget_all_but(self, nodes: set[str]) -> None:
        self._read_at = {name: at for name, at in self._read_at.items() if name in nodes}

    def _get(self, url: str, **query: str | float) -> httpx2.Response:
        headers = (
            {"Authorization": f"Bearer {read_token(self._token_file)}"} if self._token_file else {}
        )
        return self._http.get(url, params=query, headers=headers).raise_for_status()

    def _record_failure(self, name: str, error: Exception) -> None:
        if name not in self.silent:
            self.silent.add(name)
            cause = str(error).partition("\n")[0] or type(error).__name__
            log.warning("no samples from %s: %s", name, cause)


class NodeSamplers(_Source):
    period_s = 1.0
    _BACKFILL_S = 420

    def __init__(self, port: int, token_file: Path | None) -> None:
        super().__init__(token_file, proxied=False)
        self._port = port
        self._pool = ThreadPoolExecutor(_AT_ONCE)

    def read(
        self, nodes: Mapping[str, tuple[Node, Sequence[Pod]]], window_s: float
    ) -> Iterator[Reading]:
        asked = []
        for node, _ in nodes.values():
            asked.append(self._pool.submit(self._ask, node))
            # Paced, so that the extender's answers do not queue behind a thousand of these.
            time.sleep(1 / _NODES_A_SECOND)
            while asked and (asked[0].done() or len(asked) >= 4 * _AT_ONCE):
                yield from filter(None, [asked.pop(0).result()])
        yield from filter(None, (answer.result() for answer in asked))

    def forget_all_but(self, nodes: set[str]) -> None:
        super().forget_all_but(nodes)
        self.silent &= nodes

    def _ask(self, node: Node) -> Reading | None:
        started = time.time()
        seconds = min(self._BACKFILL_S, started - self._read_at.get(node.name, 0) + _TIMEOUT_S)
        try:
            if not node.address:
                raise ValueError("its Node has no InternalIP")
            host = f"[{node.address}]" if ":" in node.address else node.address
            answer = self._get(f"http://{host}:{self._port}/samples", seconds=round(seconds))
            answered = started + answer.elapsed.total_seconds() / 2
            report = documents.load(answer.content, "its answer")
            reading = Reading(node.name, read_gpus(report), answered - report["now_s"])
        except _BAD_ANSWER as error:
            self._record_failure(node.name, error)
            return None
        self.silent.discard(node.name)
        self._read_at[node.name] = started
        return reading


class Prometheus(_Source):
    def __init__(self, url: str, scrape_s: float, token_file: Path | None) -> None:
        super().__init__(token_file, proxied=True)
        self._url, self.period_s = url.rstrip("/"), scrape_s
        self._http.timeout = httpx2.Timeout(60)

    def read(
        self, nodes: Mapping[str, tuple[Node, Sequence[Pod]]], window_s: float
    ) -> Iterator[Reading]:
        now = time.time()
        earliest = min((self._read_at.get(name, 0) for name in nodes), default=now)
        seconds = round(min(window_s, now - earliest) + 3 * self.period_s)
        pods = {(pod.namespace, pod.name): pod for _, pods in nodes.values() for pod in pods}
        try:
            rates = {column: self._rates(column, now, seconds) for column in _CPU_RATES}
            # The samples themselves, since a query at steps would paper over the holes.
            series = self._query("query", query=f"{_UTILIZATION}[{seconds}s]", time=now)
            gpus: dict[str, list[Gpu]] = defaultdict(list)
            for found in series:
                if pod := pods.get(key := _pod_of(found["metric"])):
                    own = {column: of_pods.get(key, []) for column, of_pods in rates.items()}
                    gpus[pod.node].append(self._gpu(found, pod, own))
        except _BAD_ANSWER as error:
            self._record_failure("Prometheus", error)
            return
        self.silent.discard("Prometheus")
        self._read_at |= dict.fromkeys(nodes, now)
        yield from (Reading(node, _merged(found), 0) for node, found in gpus.items())

    def _gpu(self, found: Any, pod: Pod, rates: dict[str, list[tuple[float, float]]]) -> Gpu:
        # A name outlives its pod, so earlier samples may be another's.
        holder = GpuPod(pod.uid, pod.namespace, pod.name, "", None, pod.scheduled_s or time.time())
        samples = [
            Sample(at, float(value) if 0 <= float(value) <= 100 else None)._replace(
                **{column: self._near(points, at) for column, points in rates.items()}  # type: ignore[arg-type]
            )
            for at, value in found["values"]
        ]
        return Gpu(found["metric"]["UUID"], pods=[holder], samples=samples)

    def _near(self, points: list[tuple[float, float]], time_s: float) -> float | None:
        at = bisect.bisect_left(points, (time_s, 0))
        return points[at][1] if points[at:] and points[at][0] - time_s <= self.period_s else None

    def _rates(
        self, column: str, now: float, seconds: int
    ) -> dict[tuple[str, str], list[tuple[float, float]]]:
        *counters, factor = _CPU_RATES[column]
        rates = " or ".join(f"rate({name}[{round(4 * self.period_s)}s])" for name in counters)
        query = f"{factor} * max by (namespace, pod, exported_namespace, exported_pod) ({rates})"
        steps = seconds // self.period_s + 1
        span = {"start": now - steps * self.period_s, "end": now + 0.01, "step": self.period_s}
        return {
            _pod_of(found["metric"]): [(at, float(value)) for at, value in found["values"]]
            for found in self._query("query_range", query=query, **span)
        }

    def _query(self, kind: str, **query: str | float) -> Any:
        return self._get(f"{self._url}/api/v1/{kind}", **query).json()["data"]["result"]


def read_token(path: Path) -> str:
    """Read a bearer token. Call it for each request, since Secrets are rotated."""
    with failing_as(f"cannot read the token {path}"):
        token = path.read_text(errors="replace").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{path} must hold a token, on one line of ASCII")
    return token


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
