"""The cluster process on a real control plane, with dead watches, odd pods and DRA."""

import time

import pytest

from tests.lab.api_cluster import PODS, ApiCluster
from tests.lab.control_plane import eventually
from tests.stand_ins.proxy import StandInProxy, running

OPTED_IN = {"priorityClassName": "notebooks"}
WAIT_S = 90


def quiet(at):
    return {}


def started(folder, apiserver=""):
    with ApiCluster(folder) as plane:
        plane.begin(apiserver)
        plane.folder = folder
        plane.add_class("notebooks", gpu_idle_seconds=10)
        plane.deploy(evict=True)
        yield plane


@pytest.fixture(scope="class")
def plane(tmp_path_factory):
    yield from started(tmp_path_factory.mktemp("faults"))


@pytest.fixture
def cluster(plane):
    yield plane
    plane.clear()


def said(cluster, name):
    return cluster.ask("/reclaim")["waiting"].get(f"default/{name}", "")


def stale(cluster):
    return "nodetune_cluster_stale_watches 0" not in cluster.ask("/metrics")


class TestFaults:
    def test_nothing_is_evicted_behind_a_silent_proxy_and_it_recovers(self, cluster):
        cluster.add_node("a", 1)
        stopped = []
        cluster.run_pod("idle", "a", lambda at: {"gpu_busy": 0 if stopped else 50}, **OPTED_IN)
        cluster.add_pod("withdrawn")
        with running(StandInProxy(cluster.api_port)) as proxy:
            account = (cluster.folder / "account").read_text()
            proxied = account.replace(f":{cluster.api_port}", f":{proxy.port}")
            (cluster.folder / "proxied").write_text(proxied)
            with cluster.serving("--evict", "--kubeconfig=proxied") as process:
                eventually(lambda: "no set of idle pods" in said(cluster, "withdrawn"), WAIT_S)
                for _ in range(45):  # quiet watches are not dead ones
                    assert not stale(cluster)
                    time.sleep(1)
                proxy.silent, silent_s = True, time.monotonic()
                stopped.append(True)
                cluster.end_pod("withdrawn")
                eventually(lambda: stale(cluster), 35)
                print(f"stale after {time.monotonic() - silent_s:.0f} s")
                eventually(lambda: "the cache is stale" in said(cluster, "withdrawn"), WAIT_S)
                time.sleep(max(0, silent_s + 90 - time.monotonic()))
                assert cluster.ask("/reclaim")["pods"]["default/idle"]["idle"]
                assert cluster.evicted() == []

                proxy.silent, restored_s = False, time.monotonic()
                eventually(lambda: not (stale(cluster) or said(cluster, "withdrawn")), 120)
                print(f"recovered after {time.monotonic() - restored_s:.0f} s")
                assert cluster.evicted() == []
                cluster.add_pod("waiting")
                assert eventually(cluster.evicted, WAIT_S) == ["idle"]
                assert time.monotonic() - restored_s < 120
                assert process.poll() is None

    def test_an_unreadable_pod_spares_its_node_and_stops_nothing_else(self, cluster):
        for node in "ab":
            cluster.add_node(node, 1)
            cluster.run_pod(f"idle-{node}", node, quiet, **OPTED_IN)
        huge = {"name": "main", "image": "none", "resources": {"requests": {"cpu": "1e30"}}}
        cluster.add_pod("huge", containers=[huge], nodeName="a")
        cluster.add_pod("waiting")
        with cluster.serving("--evict"):
            assert eventually(cluster.evicted, WAIT_S) == ["idle-b"]


@pytest.fixture(params=["v1", "v1beta2", "v1beta1"])
def dra(request, tmp_path):
    """A control plane that serves DRA in this version alone."""
    others = "" if request.param == "v1" else "resource.k8s.io/v1=false,"
    for plane in started(
        tmp_path, f"--runtime-config={others}resource.k8s.io/{request.param}=true"
    ):
        yield plane, request.param


def test_a_pod_whose_gpu_comes_from_a_claim_is_judged(dra):
    cluster, version = dra
    claims = f"/apis/resource.k8s.io/{version}/namespaces/default/resourceclaims"
    cluster.add_node("a", 0)
    for name, driver, figures in (
        ("idle", "gpu.nvidia.com", quiet),
        ("starved", "gpu.nvidia.com", lambda at: {"cpu_wait": 80}),
        ("network", "dra.net", quiet),
        ("waiting", "gpu.nvidia.com", None),
    ):
        exactly = {"deviceClassName": driver}
        request = {"name": "r", **(exactly if version == "v1beta1" else {"exactly": exactly})}
        body = {"metadata": {"name": name}, "spec": {"devices": {"requests": [request]}}}
        cluster.call("POST", claims, body)
        spec = {"containers": [{"name": "main", "image": "none"}], **OPTED_IN}
        # The starved pod's claim is named as one made from a template is, in its status.
        source = "resourceClaimTemplateName" if name == "starved" else "resourceClaimName"
        spec["resourceClaims"] = [{"name": "gpu", source: name}]
        if figures:
            result = {"request": "r", "driver": driver, "pool": "a", "device": name}
            status = {"allocation": {"devices": {"results": [result]}}}
            cluster.call("PATCH", f"{claims}/{name}/status", {"status": status})
            cluster.run_pod(name, "a", figures, **spec)
        else:
            cluster.add_pod(name, schedulerName="none", **spec)
    named = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "starved"}]}
    cluster.call("PATCH", f"{PODS}/starved/status", {"status": named})
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    cluster.call("PATCH", f"{PODS}/waiting/status", {"status": {"conditions": [condition]}})
    with cluster.serving("--evict"):
        assert "it has resource claims" in eventually(lambda: said(cluster, "waiting"), WAIT_S)
        judged = cluster.ask("/reclaim")["pods"]
    assert {name: pod["reason"] for name, pod in judged.items()} == {
        "default/idle": None,
        "default/starved": "cpu-starved: it needs tuning",
    }
    assert judged["default/idle"]["idle_gpu_hours"] > 0
