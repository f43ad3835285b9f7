import os
import struct
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from nodetune.model import paths
from nodetune.node.tiers.agent import service
from tests.stand_ins.runtime import frame

GPU = {"env": ["NVIDIA_VISIBLE_DEVICES=GPU-1234"]}


@pytest.fixture
def runtime(make_runtime):
    runtime = make_runtime()
    runtime.start_agent()
    runtime.accept()
    return runtime


def release(runtime):
    runtime.kill_agent()
    service.release(str(runtime.root))


def test_it_attaches_at_the_socket_that_apply_has_named(make_runtime):
    runtime = make_runtime()
    os.rename(f"{runtime.root}{paths.NRI_SOCKET}", runtime.root / "run/site.sock")
    runtime.kubelet.write(paths.NRI_SOCKET_FILE, "/run/site.sock\n")
    runtime.start_agent()
    runtime.accept()
    assert runtime.setting(runtime.run_pod(20, tier="batch")) == "idle"


def test_a_pods_tier_is_set_by_the_time_of_the_reply(runtime):
    assert runtime.setting(runtime.run_pod(20, tier="batch")) == "idle"
    assert runtime.setting(runtime.run_pod(20, tier="critical")) == 10000
    assert runtime.setting(runtime.run_pod(10)) == 5000
    newer = runtime.make_pod(5, tier="batch")
    runtime.call("RunPodSandbox", "PodCall", pod=newer)
    assert runtime.setting(newer) == "idle"


@pytest.mark.parametrize(
    "container",
    [
        GPU,
        {"linux": {"devices": [{"name": "/dev/nvidia0"}]}},
        {"CDI_devices": [{"name": "nvidia.com/gpu=0"}]},
    ],
)
def test_a_gpu_makes_a_pod_critical_and_its_sidecar_does_not_undo_that(runtime, container):
    system, pod = runtime.run_pod(4, namespace="kube-system"), runtime.run_pod(40)
    runtime.call("CreateContainer", "PodCall", pod=pod, container=container)
    assert runtime.setting(pod) == 10000
    runtime.call("CreateContainer", "PodCall", pod=pod, container={"created_at": -1})
    assert (runtime.setting(pod), runtime.setting(system)) == (10000, 1000)
    runtime.remove_pod(pod)
    runtime.settle()
    assert runtime.setting(system) == 4


def test_originals_survive_a_kill_and_a_resize(runtime):
    small, large = runtime.run_pod(10, tier="critical"), runtime.run_pod(40)
    runtime.call("CreateContainer", "PodCall", pod=large, container=GPU)
    batch = runtime.run_pod(7, tier="batch")
    runtime.start_agent()
    runtime.accept([small, large, batch], [{"pod_sandbox_id": large["id"], **GPU}])
    assert [runtime.setting(pod) for pod in (small, large, batch)] == [2500, 10000, "idle"]
    (runtime.cgroup(small) / "cpu.weight").write_text("80\n")
    runtime.call("StateChange", "StateChange", event=9, pod=small)
    runtime.settle()
    assert [runtime.setting(pod) for pod in (small, large)] == [10000, 5000]
    release(runtime)
    assert [runtime.setting(pod) for pod in (small, large, batch)] == [80, 40, 7]


def test_a_pod_that_cannot_be_set_is_not_failed(runtime):
    broken = runtime.make_pod(1, tier="batch")
    (runtime.cgroup(broken) / "cpu.weight").write_text("nonsense")
    runtime.call("RunPodSandbox", "PodCall", pod=broken)
    assert runtime.setting(runtime.run_pod(1, tier="batch")) == "idle"


def test_it_writes_only_to_a_pods_own_cgroup(runtime):
    pod = runtime.make_pod(9, tier="batch")
    parent = pod["linux"]["cgroup_parent"].replace("/kubepods/", "/kubepods/../kubepods/")
    runtime.call("RunPodSandbox", "PodCall", pod={**pod, "linux": {"cgroup_parent": parent}})
    assert runtime.setting(pod) == 9


@pytest.mark.parametrize(
    "garbage",
    [struct.pack(">II", 1, 2**32 - 1), struct.pack(">II", 9, 0), frame(1, 1, 1, b"\xff" * 20)],
)
def test_a_bad_frame_costs_a_reconnect_and_not_the_process(runtime, garbage):
    runtime.connection.sendall(garbage)
    assert runtime.connection.recv(1) == b""
    missed = runtime.make_pod(3, tier="batch")
    runtime.accept([missed])
    assert (runtime.agent.poll(), runtime.setting(missed)) == (None, "idle")


def test_metrics_parse_with_the_prometheus_client(runtime):
    pod = {**runtime.make_pod(20, tier="critical"), "name": 'a"b\\c\nd'}
    (runtime.cgroup(pod) / "cgroup.threads").write_text(f"{os.getpid()}\n")
    (runtime.cgroup(pod) / "cpu.stat").write_text("nr_periods 10\nnr_throttled 4\n")
    runtime.call("RunPodSandbox", "PodCall", pod=pod)
    runtime.wait_until_reported(pods=1)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = opener.open(f"http://127.0.0.1:{runtime.metrics_port}/metrics").read().decode()
    samples = {s.name: s for family in text_string_to_metric_families(text) for s in family.samples}
    labels = samples["nodetune_pod_info"].labels
    assert (labels["pod"], labels["tier"], labels["protection"]) == (
        pod["name"],
        "critical",
        "partial",
    )
    assert samples["nodetune_agent_attached"].value == 1
    assert samples["nodetune_pod_throttled_periods_total"].value == 4
    assert samples["nodetune_run_queue_length"].value >= 1
