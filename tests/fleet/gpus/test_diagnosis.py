"""What a diagnosis of live hosts adds to the rules: who starved a GPU, and a trace."""

import json
from unittest import mock

import pytest

from nodetune.cli.gpu.report import as_document
from nodetune.fleet import why
from nodetune.fleet.gpus import diagnosis
from nodetune.fleet.gpus.sampling import FleetSampler, FleetSamples
from nodetune.model.gpu import Gpu, GpuPod, Sample

CULPRIT = {"name": "a/noisy", "share": 0.9, "itself": False, "real_time": False}


def gpu_of(pod, **figures):
    samples = [Sample(100 + second, **figures) for second in range(60)]
    return Gpu(f"GPU-{pod}", pods=[GpuPod(pod, "a", pod, "main", None, 110)], samples=samples)


def episode(pod, advice):
    return {"pod": pod, "culprits": [CULPRIT], "from_counters": False, "advice": advice}


@pytest.fixture
def fleet(monkeypatch):
    """A stand-in for two hosts. Only the GPU of `slow` is starved."""
    starved, idle = gpu_of("train", gpu_busy=20, cpu_wait=65), gpu_of("rest", gpu_busy=0)
    samples = FleetSamples({"slow": [starved], "quiet": [idle]})
    losses = {"episodes": [episode("a/other", "Not this."), episode("a/train", "Label it.")]}
    monkeypatch.setattr(FleetSampler, "sample", lambda self: samples)
    monkeypatch.setattr(why, "ask", lambda hosts, *_: dict.fromkeys(hosts, losses))
    return mock.Mock(only=mock.Mock(side_effect=sorted))


def test_a_starved_gpu_gets_the_culprits_of_its_own_pod_and_no_other_host_is_asked(fleet):
    gpus = json.loads(as_document(diagnosis.diagnose(fleet, None, None)))["gpus"]
    starved, idle = gpus["GPU-train"], gpus["GPU-rest"]
    assert starved["evidence"].endswith(" The time went to: 90% a/noisy.")
    assert (starved["advice"], starved["culprits"]) == ("Label it.", [CULPRIT])
    assert (idle["host"], idle["pods"], idle["culprits"]) == ("quiet", ["a/rest"], [])
    fleet.only.assert_called_once_with({"slow"})


def test_a_trace_begins_when_the_first_pod_did(fleet):
    write_trace = mock.Mock()
    diagnosis.diagnose(fleet, None, write_trace)
    samples, start_s = write_trace.call_args.args
    assert start_s == 110
    assert {name: len(own) for name, own in samples.items()} == {"GPU-train": 50, "GPU-rest": 50}
