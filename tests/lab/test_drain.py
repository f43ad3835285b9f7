"""Cordons and drains against a real API server, with Nodes that no kubelet stands behind."""

from dataclasses import replace

import pytest

from nodetune.fleet.rollout.cluster import Cluster
from nodetune.fleet.rollout.drain import Deferred, Drain
from nodetune.fleet.rollout.options import Options
from nodetune.model.errors import NodetuneError
from nodetune.node.pods.work import POD, Work, Workload
from tests.lab.control_plane import ControlPlane

NODES = "/api/v1/nodes"
PODS = "/api/v1/namespaces/default/pods"
KARPENTER = "karpenter.sh/do-not-disrupt"
AUTOSCALER = "cluster-autoscaler.kubernetes.io/scale-down-disabled"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        plane.start(controllers=False)
        yield plane


def report(plane, name, boot_id, ready="True", gpus=8):
    status = {
        "nodeInfo": {"bootID": boot_id},
        "conditions": [{"type": "Ready", "status": ready}],
        "allocatable": {"nvidia.com/gpu": str(gpus)},
    }
    plane.call("PATCH", f"{NODES}/{name}/status", {"status": status})


def drain_of_new_node(plane, name, **spec):
    plane.call("POST", NODES, {"metadata": {"name": name}, "spec": spec})
    report(plane, name, "old")
    return Drain(Cluster(plane.kubeconfig, None), name, Options(reboot_timeout=1), print, Work)


def bind_pod(plane, node, name, owner=None, volumes=(), **metadata):
    """With no grace period, so that an eviction needs no kubelet. Returns its UID."""
    if owner:
        reference = {"apiVersion": "v1", "kind": owner, "name": "o", "uid": "o", "controller": True}
        metadata["ownerReferences"] = [reference]
    spec = {"nodeName": node, "terminationGracePeriodSeconds": 0, "volumes": list(volumes)}
    spec["containers"] = [{"name": "main", "image": "none"}]
    pod = plane.call("POST", PODS, {"metadata": {"name": name, **metadata}, "spec": spec})
    return pod["metadata"]["uid"]


def pods_of(plane, node):
    listed = plane.call("GET", f"{PODS}?fieldSelector=spec.nodeName={node}")["items"]
    return [pod["metadata"]["name"] for pod in listed]


@pytest.mark.parametrize("was_cordoned", [False, True], ids=["our cordon", "their cordon"])
def test_a_cordon_is_lifted_only_if_it_was_ours_even_by_a_later_run(plane, was_cordoned):
    path = f"{NODES}/node-{was_cordoned:d}"
    drain = drain_of_new_node(plane, f"node-{was_cordoned:d}", unschedulable=was_cordoned)
    drain.run()
    drain.run()
    assert plane.call("GET", path)["spec"]["unschedulable"]
    drain.uncordon()
    node = plane.call("GET", path)
    assert node["spec"].get("unschedulable", False) == was_cordoned
    assert not node["metadata"].get("annotations")


def test_a_node_is_back_once_it_is_ready_in_this_boot_with_all_its_gpus(plane):
    drain = drain_of_new_node(plane, "gpus")
    drain.run()
    for state, awaited in (
        ({"boot_id": "old"}, "the Node to be Ready"),
        ({"boot_id": "new", "ready": "False"}, "the Node to be Ready"),
        ({"boot_id": "new", "gpus": 7}, "8 nvidia.com/gpu to be allocatable again"),
    ):
        report(plane, "gpus", **state)
        with pytest.raises(NodetuneError, match=awaited):
            drain.await_ready("new")
    report(plane, "gpus", "new")
    drain.await_ready("new")


@pytest.mark.parametrize(
    ("name", "theirs"), [("bare", {}), ("annotated", {KARPENTER: "true", AUTOSCALER: "false"})]
)
def test_autoscalers_are_held_off_from_the_cordon_to_the_uncordon(plane, name, theirs):
    def annotations():
        return plane.call("GET", f"{NODES}/{name}")["metadata"].get("annotations", {})

    drain = drain_of_new_node(plane, name)
    plane.call("PATCH", f"{NODES}/{name}", {"metadata": {"annotations": theirs}})
    drain.run()
    drain.run()
    assert (annotations()[KARPENTER], annotations()[AUTOSCALER]) == ("true", "true")
    drain.uncordon()
    assert annotations() == theirs


def test_only_data_on_disk_that_nobody_gave_up_stops_a_drain(plane):
    drain, scratch = drain_of_new_node(plane, "data"), [{"name": "scratch", "emptyDir": {}}]
    safe = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
    bind_pod(plane, "data", "job", "Job", scratch)
    bind_pod(plane, "data", "marked", "Job", scratch, annotations=safe)
    bind_pod(plane, "data", "shm", "Job", [{"name": "shm", "emptyDir": {"medium": "Memory"}}])
    bind_pod(plane, "data", "web", "ReplicaSet", scratch)
    with pytest.raises(Deferred, match=r"data of default/job \(scratch\); see"):
        drain.run()
    assert pods_of(plane, "data") == ["job", "marked", "shm", "web"]
    replace(drain, options=Options(delete_emptydir_data=True)).run()
    assert pods_of(plane, "data") == []


def test_a_pod_that_holds_a_gpu_without_a_limit_is_not_evicted(plane):
    drain = drain_of_new_node(plane, "shared")
    work = Work([Workload(POD, bind_pod(plane, "shared", "trainer", "Job"), "trainer")])
    with pytest.raises(Deferred, match="the GPU pods default/trainer"):
        replace(drain, read_work=lambda: work).run()
    assert pods_of(plane, "shared") == ["trainer"]


def test_a_tenant_that_is_named_like_our_pods_is_drained_like_any_other(plane):
    work = Work(own=[bind_pod(plane, "names", "nodetune-connector-ours")])
    bind_pod(plane, "names", "nodetune-connector-x")
    drain = replace(drain_of_new_node(plane, "names"), read_work=lambda: work)
    with pytest.raises(Deferred, match="recreate default/nodetune-connector-x; see"):
        drain.require_evictable()
    replace(drain, options=Options(evict_unmanaged=True)).run()
    assert pods_of(plane, "names") == ["nodetune-connector-ours"]
