import json
import time
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
import tenacity

from nodetune.cluster.cache import Cache
from nodetune.cluster.reclaim.idleness import PREFIX
from nodetune.cluster.reclaim.reclaimer import Reclaimer
from nodetune.cluster.sources import NodeSamplers
from nodetune.cluster.telemetry import Telemetry
from nodetune.kube import retry
from nodetune.kube.client import Client
from nodetune.model.gpu import Gpu, GpuPod, Sample
from tests.stand_ins.api_server import StandInApiServer
from tests.stand_ins.proxy import http_server
from tests.stand_ins.samplers import QUIET


class SmallCluster:
    """A node whose one GPU an idle pod holds, and a pod that waits for it."""

    def __init__(self):
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "allocatable": {"pods": "110", "nvidia.com/gpu": "1"},
        }
        annotations = {f"{PREFIX}gpu-idle-seconds": "60"}
        self.api = StandInApiServer(
            nodes=[{"metadata": {"name": "a"}, "status": status}],
            priorityclasses=[{"metadata": {"name": "notebooks", "annotations": annotations}}],
            pods=[self.pod("idle", "a"), self.pod("waiting")],
        )
        self.api.url = "http://stand-in"
        self.figures = lambda name, age_s: {}
        self.answer = lambda handler: (200, json.dumps(self.report(handler)))

    @staticmethod
    def pod(name, node=None, ready_for_s=3600):
        since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - ready_for_s))
        running = [
            {"type": kind, "status": "True", "lastTransitionTime": since}
            for kind in ("PodScheduled", "Ready")
        ]
        waiting = [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]
        container = {"resources": {"limits": {"nvidia.com/gpu": "1"}}}
        return {
            "metadata": {"namespace": "jobs", "name": name, "uid": name},
            "spec": {"containers": [container], "nodeName": node, "priorityClassName": "notebooks"},
            "status": {"conditions": running if node else waiting},
        }

    def report(self, handler):
        now, seconds = time.time(), dict(parse_qsl(urlsplit(handler.path).query))["seconds"]
        gpus = [
            Gpu(
                f"GPU-{name}",
                pods=[GpuPod(name, "jobs", name, "main", None, 0)],
                samples=[
                    Sample(now - age, **QUIET | self.figures(name, age))
                    for age in range(int(seconds), -1, -1)
                ],
            ).as_json()
            for name in (
                p["metadata"]["name"] for p in self.api.objects["pods"] if p["spec"]["nodeName"]
            )
        ]
        return {"version": 1, "now_s": now, "columns": Sample._fields, "gpus": gpus}

    def start(self, source=None):
        client = Client(self.api)
        cache = Cache(client, "nodetune")
        cache.start()
        telemetry = Telemetry(cache, source or NodeSamplers(self.port, None), 15)
        reclaimer = Reclaimer(client, cache, telemetry, "nodetune", 0, evicts=True)

        def cycle():
            telemetry.poll_all()
            reclaimer.cycle()
            return reclaimer.report

        return SimpleNamespace(client=client, cache=cache, telemetry=telemetry, cycle=cycle)

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(retry, "BACKOFF", tenacity.wait_fixed(0.01))
    cluster = SmallCluster()
    with http_server(lambda handler: cluster.answer(handler)) as server:
        cluster.port = server.server_port
        yield cluster
    cluster.api.closed = True
