"""A simulated vLLM server, and a Deployment of them behind a Service.

It follows `Scheduler.schedule` in vLLM's V1 engine, with the API server's defaults: each step
gives a token to every decoding request, then fills its token budget with chunks of prompts, first
come first served. A step takes as long as its memory traffic or its arithmetic, whichever is
longer. It reserves a request's whole KV cache at admission, where vLLM would preempt later.
"""

import heapq
import math
import random
from collections import deque
from typing import NamedTuple

from nodetune.cluster.scale import queueing, queues, scaling

TOKEN_BUDGET, MAX_SEQUENCES = 2048, 256
# A model of 8 billion parameters, in 16 bits.
PARAMETERS, KV_BYTES_A_TOKEN = 8e9, 128 << 10
BANDWIDTH_REACHED, FLOPS_REACHED = 0.7, 0.5


class Card(NamedTuple):
    memory_gb: float
    bandwidth_gb_s: float
    teraflops: float


A100, L4, L40S = Card(80, 2039, 312), Card(24, 300, 121), Card(48, 864, 362)


class Request(NamedTuple):
    time_s: float
    prompt: int
    output: int


class StandInVllm:
    def __init__(self, card, first_tokens, now_s=0):
        self.card, self.now_s, self.busy_s, self.finished = card, now_s, 0, 0
        self.waiting, self._prefilling, self._decoding = deque(), deque(), []
        self._first_tokens, self._steps, self._held = first_tokens, 0, 0
        self._room = (0.9e9 * card.memory_gb - 2 * PARAMETERS - 1.5e9) / KV_BYTES_A_TOKEN

    @property
    def running(self):
        return len(self._prefilling) + len(self._decoding)

    def metrics(self):
        labels = 'engine="0",model_name="llama"'
        return (
            f"vllm:num_requests_running{{{labels}}} {self.running:.1f}\n"
            f"vllm:num_requests_waiting{{{labels}}} {len(self.waiting):.1f}\n"
            f'vllm:request_success_total{{{labels},finished_reason="stop"}} {self.finished:.1f}\n'
            f'vllm:request_success_total{{{labels},finished_reason="length"}} 0.0\n'
        ).encode()

    def run_until(self, time_s):
        while self.now_s < time_s and (self.waiting or self.running):
            self._step(time_s)
        self.now_s = max(self.now_s, time_s)

    def _step(self, until_s):
        budget, prefilled = TOKEN_BUDGET - len(self._decoding), []
        while budget and (self._prefilling or self._admit()):
            request, left = self._prefilling.popleft()
            if left > budget:
                self._prefilling.append((request, left - budget))
            else:
                prefilled.append(request)
            budget -= min(left, budget)
            if self.running + len(prefilled) >= MAX_SEQUENCES:
                break
        moved = 2 * PARAMETERS + self._held * KV_BYTES_A_TOKEN
        took_s = max(
            moved / (BANDWIDTH_REACHED * 1e9 * self.card.bandwidth_gb_s),
            2 * PARAMETERS * (TOKEN_BUDGET - budget) / (FLOPS_REACHED * 1e12 * self.card.teraflops),
        )
        steps = 1
        if not (prefilled or self._prefilling):  # steps are alike until a request ends or arrives
            steps = min(self._decoding[0][0] - self._steps, (until_s - self.now_s) / took_s)
            steps = math.ceil(steps)
        self._steps += steps
        self.now_s += steps * took_s
        self.busy_s += steps * took_s
        for request in prefilled:
            self._first_tokens.append((request.time_s, self.now_s - request.time_s))
            heapq.heappush(self._decoding, (self._steps + request.output - 1, request))
        while self._decoding and self._decoding[0][0] <= self._steps:
            _, request = heapq.heappop(self._decoding)
            self._held -= request.prompt + request.output
            self.finished += 1

    def _admit(self):
        if not self.waiting or self.running >= MAX_SEQUENCES:
            return False
        request = self.waiting[0]
        if self._held + request.prompt + request.output > self._room:
            return False
        self._held += request.prompt + request.output
        self._prefilling.append((self.waiting.popleft(), request.prompt))
        return True


class Outcome(NamedTuple):
    signal: list[int]  # at each step of the HPA
    first_tokens: list[tuple[float, float]]  # each request's arrival, and its wait for a token


def serve(requests, card, replicas, by=None, cold_start_s=240):
    """Replay requests. The replicas are fixed, or follow the signal `by` "queue" or "utilization".

    Like kube-proxy, it sends each request to a random ready replica.
    """
    outcome, pick, coming = Outcome([], []), random.Random(0).choice, deque(requests)
    servers = [StandInVllm(card, outcome.first_tokens) for _ in range(replicas)]
    ready_s, everyone = [0] * replicas, list(servers)
    history, rise, loads, busy_s = queueing.QueueHistory(), scaling.LastRise(), [], {}
    for now in range(queueing.PERIOD_S, int(requests[-1].time_s) + 10, queueing.PERIOD_S):
        ready = [server for server, at in zip(servers, ready_s, strict=True) if at < now]
        while coming and coming[0].time_s < now:
            server = pick(ready)
            server.run_until(coming[0].time_s)
            server.waiting.append(coming.popleft())
        for server in ready:
            server.run_until(now)
        if by == "queue":
            history.add(now, {id(s): queues.parse(s.metrics(), now) for s in ready})
        if not by or now % scaling.STEP_S:
            continue
        if by == "queue":
            wanted = history.signal(now, len(servers)).replicas
        else:
            # NVML's utilization is the share of time in which any kernel ran.
            shares = [min(1, (s.busy_s - busy_s.get(s, 0)) / scaling.STEP_S) for s in ready]
            busy_s = {server: server.busy_s for server in ready}
            loads.append(scaling.Load(100 * sum(shares), len(ready)))
            rise.add(loads[-1])
            wanted, _ = scaling.signal(
                loads, len(servers), len(ready), None, rise.unlowered_percent
            )
        outcome.signal.append(wanted)
        new = [StandInVllm(card, outcome.first_tokens, now) for _ in range(wanted - len(servers))]
        servers, everyone = servers[:wanted] + new, everyone + new
        ready_s = ready_s[:wanted] + [now + cold_start_s] * len(new)
    for server in everyone:
        server.run_until(1e9)
    return outcome


def share_within(first_tokens, seconds):
    return sum(wait <= seconds for _, wait in first_tokens) / max(1, len(first_tokens))


def needed(requests, card, seconds=10):
    """The fewest fixed replicas that give 95% of the requests their first token in time."""
    replicas = 1
    while share_within(serve(requests, card, replicas).first_tokens, seconds) < 0.95:
        replicas += 1
    return replicas
