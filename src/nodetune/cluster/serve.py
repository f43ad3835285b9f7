"""`nodetune cluster serve`: runs the reclaimer, the extender and the scaler over one cache."""

import json
import logging
import sys
import time
from dataclasses import replace
from typing import NoReturn

from nodetune.cluster import http
from nodetune.cluster.cache import Cache
from nodetune.cluster.extender.extender import Extender
from nodetune.cluster.informer import patiently
from nodetune.cluster.reclaim.reclaimer import Reclaimer
from nodetune.cluster.scale.queues import Queues
from nodetune.cluster.scale.scaler import DISCOVERY, KINDS, METRIC, METRICS_API, Scaler
from nodetune.cluster.sources import NodeSamplers, Prometheus
from nodetune.cluster.telemetry import Telemetry
from nodetune.kube.client import Client
from nodetune.kube.resources import CONFIG_MAPS
from nodetune.model.documents import VERSION
from nodetune.model.errors import NodetuneError
from nodetune.node.metrics.exposition import family

AGGREGATOR_SETTINGS = "extension-apiserver-authentication"
_NAME = "[a-z0-9][a-z0-9.-]*"

log = logging.getLogger(__name__)


def serve(
    client: Client,
    source: NodeSamplers | Prometheus,
    config: http.ServerConfig,
    *,
    namespace: str,
    interval: float,
    cooldown: float,
    evict: bool,
    scheme: str,
    queue_wait: float,
) -> NoReturn:
    cache = Cache(client, namespace)
    telemetry, extender = Telemetry(cache, source, interval), Extender(cache, scheme)
    cache.on_gpu_pods_changed, telemetry.on_reading = extender.update, extender.take
    reclaimer = Reclaimer(client, cache, telemetry, namespace, cooldown, evicts=evict)
    queues = Queues(cache)
    scaler = Scaler(client, cache, telemetry, queues, queue_wait)
    namespace_part = f"{{namespace:{_NAME}}}"
    routes: dict[str, http.Route] = {
        "POST /filter": extender.filter,
        "POST /prioritize": extender.prioritize,
        "GET /reclaim": lambda _: {"version": VERSION, **reclaimer.report},
        "GET /metrics": lambda _: _metrics(reclaimer, len(source.silent), len(cache.stale)),
        f"GET /scale/{namespace_part}/{{kind:{'|'.join(KINDS)}}}/{{name:{_NAME}}}": scaler.report,
        f"GET /apis/{METRICS_API}": lambda _: DISCOVERY,
        f"GET /apis/{METRICS_API}/namespaces/{namespace_part}/{METRIC}": scaler.external_metric,
    }
    # A bad option should not have to wait for a large cluster to be listed.
    config.validate()
    cache.start()
    if isinstance(source, NodeSamplers):
        source.require_private(cache.nodes.all())
    queues.start()
    # The scheduler waits for each answer, and polling would hold the interpreter 5 ms at a time.
    sys.setswitchinterval(0.0005)
    http.start(config, routes)
    mode = "" if evict else "; reclaim is a dry run"
    log.info("serving on %s port %s%s", config.address, config.port, mode)
    while True:
        due = time.monotonic() + interval
        for task in (telemetry.poll_all, extender.refresh, scaler.observe, reclaimer.cycle):
            try:
                task()
            except Exception:
                # The scheduler and the HPA still need their answers.
                log.exception("%s failed", task.__qualname__)
                break
        time.sleep(max(0, due - time.monotonic()))


def with_aggregator(client: Client, config: http.ServerConfig) -> http.ServerConfig:
    """Also accept the API server's proxy certificate, with which it forwards the HPA's requests."""
    settings = patiently(
        f"read the ConfigMap kube-system/{AGGREGATOR_SETTINGS}",
        lambda: client.get(CONFIG_MAPS, AGGREGATOR_SETTINGS, "kube-system").get("data", {}),
    )
    if not (authority := settings.get("requestheader-client-ca-file")):
        raise NodetuneError("--hpa needs an API server with --requestheader-client-ca-file")
    names = json.loads(settings.get("requestheader-allowed-names") or "[]") or []
    if not names:
        log.warning("the API server allows any proxy's name; give its own with --client-name")
    return replace(
        config,
        client_cas=(*config.client_cas, authority),
        client_names=config.client_names | {*names},
    )


def _metrics(reclaimer: Reclaimer, silent: int, stale: int) -> str:
    report = reclaimer.report
    idle = sum(pod["idle"] for pod in report["pods"].values())
    figures = [
        ("idle_gpu_hours", "GPU-hours in the pods' present idle spells.", report["idle_gpu_hours"]),
        ("idle_pods", "Pods that could be reclaimed.", idle),
        ("waiting_pods", "GPU pods that cannot be scheduled.", len(report["waiting"])),
        ("evictions_total", "Idle pods that this replica has evicted.", reclaimer.evictions),
        ("silent_sources", "Nodes, or Prometheus, that gave no samples.", silent),
        ("stale_watches", "Watches that are down. While any is, nothing is evicted.", stale),
    ]
    return "".join(family(f"cluster_{name}", summary, [({}, n)]) for name, summary, n in figures)
