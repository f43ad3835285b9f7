"""What a drain evicts, waits for and leaves alone, on stand-ins."""

import shutil

import pytest

from nodetune.fleet.rollout import drain
from nodetune.fleet.rollout.pods import PodInfo
from tests.fleet.rollout.running import just_before, run, surveyed
from tests.stand_ins import checkpoints

SCRATCH = {"name": "scratch", "emptyDir": {}}
SAFE = "cluster-autoscaler.kubernetes.io/safe-to-evict"
DRAINED = ["cordon a", "evict p", "reboot a", "check a", "uncordon a"]
REBOOTED = ["cordon a", "reboot a", "check a", "uncordon a"]


@pytest.fixture
def node(cluster):
    del cluster.remotes["b"], cluster.remotes["c"]
    return cluster.remotes["a"].node


def pod(owner="Job", *volumes, limits=None, **metadata):
    owners = [{"kind": owner, "controller": True}] if owner else []
    metadata = {"namespace": "n", "name": "p", "uid": "u", "ownerReferences": owners, **metadata}
    spec = {"containers": [{"resources": {"limits": limits or {}}}], "volumes": list(volumes)}
    return PodInfo.read({"metadata": metadata, "spec": spec})


def deferral(cluster, **options):
    """Returns why the node was deferred, which must have left it as it was."""
    node = cluster.remotes["a"].node
    before = node.persistent_files()
    outcome = run(cluster, **options)["a"]
    assert (outcome["state"], cluster.events, node.persistent_files()) == ("pending", [], before)
    return outcome["notes"][-1]


@pytest.mark.parametrize(
    ("holder", "options"),
    [
        (pod("Job", SCRATCH), {}),
        (pod("StatefulSet", {"name": "scratch", "emptyDir": {"sizeLimit": "1Gi"}}), {}),
        (pod("Job", {"name": "scratch", "ephemeral": {"volumeClaimTemplate": {}}}), {}),
        (pod("Job", SCRATCH, annotations={SAFE: "false", f"{SAFE}-local-volumes": "tmp"}), {}),
        (pod(None, SCRATCH), {"evict_unmanaged": True}),
        (pod("Job", SCRATCH, limits={"nvidia.com/gpu": "1"}), {"gpu_pods": "evict"}),
    ],
)
def test_data_that_would_go_with_its_pod_needs_consent(cluster, node, holder, options):
    cluster.pods["a"] = [holder]
    assert "n/p (scratch); see --delete-emptydir-data" in deferral(cluster, **options)
    run(cluster, delete_emptydir_data=True, **options)
    assert cluster.events == DRAINED


@pytest.mark.parametrize(
    "harmless",
    [
        pod("Job", {"name": "shm", "emptyDir": {"medium": "Memory"}}),
        pod("Job", {"name": "pages", "emptyDir": {"medium": "HugePages-2Mi"}}),
        pod("Job", {"name": "kept", "persistentVolumeClaim": {"claimName": "c"}}),
        pod("Job", SCRATCH, annotations={SAFE: "true"}),
        pod("Job", SCRATCH, annotations={f"{SAFE}-local-volumes": "tmp,scratch"}),
        pod(None, SCRATCH, deletionTimestamp="2026-01-01T00:00:00Z"),
    ],
)
def test_a_pod_with_no_data_to_lose_is_evicted(cluster, node, harmless):
    cluster.pods["a"] = [harmless]
    assert "local data" not in str(run(cluster)["a"])
    assert cluster.events == DRAINED


def test_a_deployments_pod_with_data_is_named_beforehand_and_evicted(cluster, node):
    cluster.pods["a"] = [pod("ReplicaSet", SCRATCH), pod("DaemonSet", SCRATCH, name="cni")]
    warning = "the drain deletes the local data of n/p (scratch)"
    assert warning in surveyed(cluster).outcomes()["a"].warnings
    assert warning in run(cluster)["a"]["warnings"]
    assert cluster.events == DRAINED


def test_a_pod_whose_gpu_only_the_node_sees_is_spared(cluster, node):
    cluster.pods["a"] = [pod(uid=node.run_pod(gpu=True))]
    assert "it runs the GPU pods n/p" in deferral(cluster)
    run(cluster, gpu_pods="evict")
    assert cluster.events == DRAINED


def test_a_gpu_that_the_node_sees_only_after_the_cordon_spares_its_pod(cluster, node):
    uid = node.run_pod()
    cluster.pods["a"] = [pod(uid=uid)]
    allocation = checkpoints.devices({uid: ["GPU-0"]})
    just_before(cluster, "cordon", lambda: node.write(checkpoints.DEVICES, allocation))
    assert "the GPU pods n/p" in run(cluster)["a"]["notes"][-1]
    assert cluster.events == ["cordon a", "uncordon a"]


def test_no_pod_is_evicted_from_a_node_that_cannot_tell_who_holds_its_gpus(cluster, node):
    node.add_gpu()
    node.write(checkpoints.DEVICES, "{")
    cluster.pods["a"] = [pod(uid=node.run_pod())]
    assert f"n/p (every pod counts as a GPU pod: {checkpoints.DEVICES}" in deferral(cluster)


@pytest.mark.parametrize("gpu_pods", ["defer", "evict"])
def test_work_that_no_drain_can_move_defers_the_node_before_its_cordon(cluster, node, gpu_pods):
    node.run_slurm_job(7)
    cluster.pods["a"] = [pod()]
    assert "the Slurm job 7, which no drain can move" in deferral(cluster, gpu_pods=gpu_pods)


def test_pods_are_evicted_only_once_the_awaited_work_has_ended(cluster, node, monkeypatch):
    def end_the_job(seconds):
        if (scope := node.path("/sys/fs/cgroup/system.slice/slurmstepd.scope/job_7")).exists():
            cluster.events.append("the job ends")
            shutil.rmtree(scope)

    node.run_slurm_job(7)
    cluster.pods["a"] = [pod()]
    monkeypatch.setattr(drain.time, "sleep", end_the_job)
    run(cluster, gpu_pods="wait")
    assert cluster.events == ["cordon a", "the job ends", *DRAINED[1:]]


def test_the_data_of_an_awaited_gpu_pod_defers_nothing(cluster, node, monkeypatch):
    cluster.pods["a"] = [pod("Job", SCRATCH, limits={"nvidia.com/gpu": "1"})]
    monkeypatch.setattr(drain.time, "sleep", lambda seconds: cluster.pods.clear())
    run(cluster, gpu_pods="wait")
    assert cluster.events == REBOOTED


def test_a_drain_is_not_over_while_the_node_runs_a_deleted_pod(cluster, node):
    uid = node.run_pod()
    assert f"waiting for the end of the pod {uid}" in run(cluster, drain_timeout=0)["a"]["error"]
    assert cluster.events == ["cordon a"]


def test_daemons_that_were_allocated_no_gpu_defer_nothing(cluster, node):
    node.add_gpu()
    node.run_pod(static=True)
    other_device = {"nvidia.com/hostdev": "1"}
    daemon = pod("DaemonSet", SCRATCH, limits=other_device, uid=node.run_daemon_set_pod())
    cluster.pods["a"] = [daemon, pod("Node", SCRATCH, name="mirror")]
    run(cluster)
    assert cluster.events == REBOOTED


@pytest.mark.parametrize("owner", ["DaemonSet", "Node"])
def test_a_daemon_with_a_gpu_needs_consent_and_is_not_waited_for(cluster, node, owner):
    if owner == "Node":
        node.run_pod(gpu=True, static=True)
        cluster.pods["a"] = [pod(owner)]
    else:
        cluster.pods["a"] = [pod(owner, uid=node.run_daemon_set_pod(gpu=True))]
    assert "which no drain can move" in deferral(cluster)
    run(cluster, gpu_pods="evict")
    assert cluster.events == REBOOTED


def test_only_its_uid_makes_a_pod_our_own(cluster, node):
    ours = pod(None, name="nodetune-connector-ours", uid=node.run_pod())
    tenants = pod(None, name="nodetune-connector-x", uid=node.run_pod())
    node.write("/run/nodetune-session-1/pod-uid", ours.uid)
    cluster.pods["a"] = [ours, tenants]
    assert "would recreate n/nodetune-connector-x; see" in deferral(cluster)
    run(cluster, evict_unmanaged=True)
    assert cluster.events == ["cordon a", "evict nodetune-connector-x", *REBOOTED[1:]]
