import random
import time

import pytest

from benchmarks import batching
from nodetune.cluster.scale.queueing import Queue, QueueHistory
from nodetune.cluster.scale.queues import Queues, parse
from nodetune.cluster.scale.scaler import Scaler
from nodetune.cluster.scale.scaling import LastRise, Load
from tests import outside_data
from tests.stand_ins import vllm
from tests.stand_ins.proxy import http_server

VLLM = """# HELP vllm:num_requests_running Number of requests in model execution batches.
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="a \\"b\\" }"} 3.0
vllm:num_requests_running{engine="1",model_name="a"} 4.0
vllm:num_requests_waiting{engine="0",model_name="a"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 2.0
vllm:request_success_total{engine="0",finished_reason="stop"} 1e+02
vllm:request_success_total{engine="0",finished_reason="length"} 5.0
vllm:request_success_created{engine="0",finished_reason="stop"} 1.7e+09
"""
TGI = "tgi_queue_size 2\n\ntgi_batch_current_size 7\n\ntgi_request_success 105\n"
TRITON = """nv_inference_pending_request_count{model="a",version="1"} 2
nv_inference_request_success{model="a",version="1"} 105
"""


@pytest.mark.parametrize(
    ("text", "queue"),
    [
        (VLLM, (0, 2, 7, 105)),
        (TGI, (0, 2, 7, 105)),
        (TRITON, (0, 2, 0, 105)),
        (TRITON + VLLM, (0, 2, 7, 105)),
        ("tgi_queue_size 2\n", (0, 2, 0, None)),
        ("<html>", None),
    ],
)
def test_each_servers_queue_is_read(text, queue):
    assert parse(text.encode(), 0) == queue


@pytest.mark.parametrize(
    "value", ["NaN", "-1", "+Inf", "many", "0\ntgi_queue_size 0" * 10_001], ids=len
)
def test_a_queue_that_is_no_count_is_refused(value):
    with pytest.raises(ValueError, match=r"."):
        parse(f"tgi_queue_size {value}\n".encode(), 0)


def chats(*phases):
    """Each phase is minutes, and requests a second."""
    rng, now, end, requests = random.Random(0), 0, 0, []
    for minutes, rate in phases:
        end += 60 * minutes
        while (now := now + rng.expovariate(rate)) < end:
            requests.append(vllm.Request(now, rng.randrange(200, 1500), rng.randrange(100, 400)))
    return requests


def test_a_server_that_is_always_busy_does_not_run_away():
    requests = chats((40, 1.5))
    assert vllm.needed(requests, vllm.L4) == 2
    assert max(vllm.serve(requests, vllm.L4, 2, "queue").signal) <= 3
    assert set(vllm.serve(requests, vllm.L4, 2, "utilization").signal) == {2, 4}


def test_the_signal_follows_a_queue_up_and_down():
    needed = vllm.needed(chats((10, 6)), vllm.L4)
    signal = vllm.serve(chats((10, 1), (20, 6), (25, 0.5)), vllm.L4, 2, "queue").signal
    assert needed <= signal[4 * 29] <= max(signal) <= 1.5 * needed
    assert signal[-1] == 1


@outside_data.needs(outside_data.REQUESTS)
def test_a_production_trace_gets_about_the_replicas_that_it_needs_from_the_start():
    requests, length = batching.read(outside_data.REQUESTS, 1)
    again = [request._replace(time_s=request.time_s + length) for request in requests]
    needed = vllm.needed(requests, vllm.A100)
    assert needed == 3
    for start in (2, 3):
        signal = vllm.serve(requests + again, vllm.A100, start, "queue").signal
        assert needed / 1.5 <= min(signal) <= max(signal) <= 1.5 * needed, start


@pytest.mark.parametrize(("every_s", "rises"), [(3600, False), (120, True)])
def test_in_a_short_history_bursts_raise_the_signal_and_a_single_one_does_not(every_s, rises):
    history, waiting, finished = QueueHistory(), 0, 0
    for at in range(0, 601, 5):  # a replica finishes 10 a step, and gets 4 or a burst
        waiting += 60 if at % every_s == 60 else 4
        finished, waiting = finished + min(10, waiting), max(0, waiting - 10)
        history.add(at, {"a": Queue(at, waiting, 0, finished)})
    assert (history.signal(600, 1).replicas > 1) == rises


@pytest.mark.parametrize(
    ("reading", "now_s", "replicas"),
    [
        (lambda at, n: Queue(at, 0, 3, at), 1000, 3),
        (lambda at, n: Queue(at, 0, 0, 0), 1000, 1),
        (lambda at, n: Queue(at, 0, 0, 0), 1100, 4),
        (lambda at, n: Queue(at, 0, 0, 0) if n else None, 1000, 4),
        (lambda at, n: Queue(at, 4, 8, None), 1000, 6),
        (lambda at, n: Queue(at, 8, 0, 100 * at), 1000, 4),
        (lambda at, n: Queue(at, at, 8, 5), 1000, 4),
        (lambda at, n: Queue(at, 50, 8, at % 200), 1000, 5),
        (lambda at, n: Queue(at, 50, 8, at if at < 700 else max(700, at - 250)), 1000, 5),
    ],
    ids=[
        "no queue",
        "unused",
        "old",
        "one silent",
        "no counter",
        "batcher",
        "hung",
        "restarts",
        "stall",
    ],
)
def test_odd_queues_get_a_bounded_signal(reading, now_s, replicas):
    history = QueueHistory()
    for at in range(0, 1001, 5):
        history.add(at, {str(n): reading(at, n) for n in range(4)})
    assert history.signal(now_s, 4).replicas == replicas


@pytest.mark.parametrize(
    ("sizes", "unlowered"),
    [
        ([(2, 100), (4, 98)], 98),
        ([(2, 100), (4, 72)], None),
        ([(2, 40), (4, 90)], None),
        ([(2, 100), (4, 98), (5, 98), (4, 98), (3, 98), (4, 98)], 98),
        ([(2, 100), (4, 98), (2, 20)], None),
        ([(2, 100), (4, 50), (4, 100)], None),
    ],
)
def test_a_rise_is_judged_by_its_first_minutes_and_outlasts_a_rolling_update(sizes, unlowered):
    rise = LastRise()
    for replicas, percent in sizes:
        for _ in range(20):
            rise.add(Load(replicas * percent, replicas))
    assert rise.unlowered_percent == unlowered


def scaler_of(small, ready_for_s, ports=(), figures=lambda age: {}):
    owner = {"controller": True, "kind": "StatefulSet", "name": "llm"}
    pods = [small.pod(f"llm-{n}", "a", seconds) for n, seconds in enumerate(ready_for_s)]
    for pod in pods:
        pod["metadata"]["ownerReferences"] = [owner]
        pod["spec"]["containers"][0]["ports"] = [{"containerPort": port} for port in ports]
        pod["status"]["podIP"] = "127.0.0.1"
    small.api.objects["pods"] = pods
    small.figures = lambda name, age: {"gpu_busy": 100, **figures(age)}
    process = small.start()
    process.telemetry.poll_all()
    queues = Queues(process.cache)
    scaler = Scaler(process.client, process.cache, process.telemetry, queues, 10)
    return lambda: scaler.signal("jobs", "statefulset", "llm"), queues


@pytest.mark.parametrize(("newer_s", "replicas"), [(3600, 8), (240, 4)])
def test_a_live_workload_rises_unless_its_last_rise_did_not_help(small, newer_s, replicas):
    signal, _ = scaler_of(small, [3600, 3600, newer_s, newer_s])
    assert signal().replicas == replicas


def watts(drawn, **more):
    return {"power_w": drawn, "power_limit_w": 400, **more}


@pytest.mark.parametrize(
    ("before", "after", "replicas"),
    [
        ({"sm_busy": 90}, {"sm_busy": 89}, 8),
        (watts(380), watts(378), 8),
        ({"sm_busy": 90}, {"sm_busy": 65}, 4),
        (watts(380), watts(300), 4),
        (watts(400, memory_busy=95), watts(400, memory_busy=95), 4),
        (watts(400, sm_busy=30), watts(400, sm_busy=30), 4),
        ({}, {}, 4),
    ],
    ids=["by SMs", "by power", "smaller batches", "less power", "decoding", "small work", "none"],
)
def test_an_overloaded_workload_rises_again_and_one_that_may_batch_is_asked_for_its_queue(
    small, before, after, replicas
):
    signal, _ = scaler_of(small, [3600, 3600, 240, 240], (), lambda s: before if s > 240 else after)
    found = signal()
    assert (found.replicas, "queue" in found.reason) == (replicas, replicas == 4)


def test_a_batching_server_may_rise_again_once_its_gpus_work_as_hard_as_before():
    rise, held = LastRise(), []
    for replicas, activity in [(2, 90), (4, 65), (4, 90), (8, 65)]:
        for _ in range(20):
            rise.add(Load(replicas * 100, replicas, activity))
        held.append(rise.unlowered_percent)
    assert held == [None, 100, None, 100]


def test_a_live_workload_follows_the_queue_on_one_of_its_ports(small, monkeypatch):
    headers, clock, real = [], [0], time.time

    def metrics(handler):
        headers.extend(handler.headers)
        return 200, f"tgi_queue_size {10 + clock[0]}\ntgi_request_success {2 * clock[0]}\n"

    with http_server(metrics) as server, http_server(lambda _: (404, "")) as other:
        signal, queues = scaler_of(small, [3600] * 2, [other.server_port, server.server_port])
        assert signal() == (2, "there are too few readings of its queue")
        monkeypatch.setattr(time, "time", lambda: real() + clock[0])
        for clock[0] in range(10, 91, 10):
            queues.poll([("jobs", "statefulset/llm")])
        # Each gets 3 requests a second and finishes 2, and is to be 80% full at most.
        assert (signal().replicas, "Authorization" in headers) == (4, False)
