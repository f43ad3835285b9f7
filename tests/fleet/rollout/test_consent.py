"""Pods that start late, and damaged files, on stand-ins."""

import pytest

from nodetune.fleet.host_config import HostConfig
from nodetune.fleet.rollout import batches
from nodetune.model import paths
from nodetune.model.errors import InputError
from tests.fleet.rollout.running import finish, just_before, run, states, surveyed
from tests.stand_ins import checkpoints

RESTART_ONLY = {"kubelet": {"topology_policy": "restricted"}}
CONTAINERD = "/etc/containerd/config.toml"


@pytest.fixture
def remote(cluster):
    del cluster.remotes["b"], cluster.remotes["c"]
    return cluster.remotes["a"]


def restarts(node):
    return [c for c in node.commands if c.endswith(("kubelet.service", "containerd.service"))]


@pytest.mark.parametrize("gpu", [True, False])
def test_a_pod_that_starts_on_an_empty_node_leaves_the_restart_pending(cluster, remote, gpu):
    run(cluster)
    remote.node.commands.clear()
    just_before(remote, "execute", lambda: remote.node.run_pod(gpu=gpu))
    outcome = run(cluster, RESTART_ONLY)["a"]
    assert (outcome["state"], restarts(remote.node), cluster.events) == ("pending", [], ["check a"])
    assert "restart kubelet" in str(outcome["pending"])
    assert "restart kubelet" not in str(outcome["changes"])


def test_a_gpu_pod_that_starts_after_the_drain_gets_no_restart_and_no_reboot(cluster, remote):
    just_before(remote, "execute", lambda: remote.node.run_pod(gpu=True))
    outcome = run(cluster)["a"]
    assert (outcome["state"], outcome["cordoned"]) == ("pending", True)
    assert (restarts(remote.node), cluster.events) == ([], ["cordon a", "check a"])


def test_a_canary_that_refuses_its_reboot_is_pending_and_proves_nothing(cluster):
    canary = cluster.remotes["a"]
    just_before(canary, "reboot", lambda: canary.node.run_pod(gpu=True))
    cluster.unhealthy = {"b"}
    outcomes = run(cluster, max_unavailable=3)
    assert states(outcomes) == ["pending", "failed", "pending"]
    assert "not rebooted" in outcomes["a"]["notes"][-1]
    assert cluster.events == ["cordon a", "check a", "cordon b", "reboot b", "check b"]


def test_consent_to_evict_gpu_pods_reaches_the_node(cluster, remote):
    just_before(remote, "execute", lambda: remote.node.run_pod(gpu=True))
    run(cluster, gpu_pods="evict")
    assert "reboot a" in cluster.events
    assert restarts(remote.node)


def test_a_node_that_fills_after_the_survey_is_not_rebooted_undrained(cluster, remote, monkeypatch):
    def no_kubeconfig(kubeconfig, context):
        raise InputError("there is no ~/.kube/config")

    run(cluster)
    monkeypatch.setattr(batches, "Cluster", no_kubeconfig)
    rolling = surveyed(cluster, RESTART_ONLY)
    remote.node.run_pod()
    outcome = finish(rolling)["a"]
    assert ("cannot be drained" in outcome["error"], cluster.events) == (True, [])


def test_a_knob_that_fails_leaves_the_others_to_roll_back_and_keeps_the_program(cluster, remote):
    run(cluster)
    node, intact = remote.node, remote.node.read(CONTAINERD)
    node.write(CONTAINERD, "[not toml")
    rolling = surveyed(cluster, steps=HostConfig.rollback)
    assert "NRI in containerd" in finish(rolling)["a"]["error"]
    assert (rolling.outcomes()["a"].exit_status(dry=False), cluster.events) == (1, [])
    assert (node.path(paths.PLAN).exists(), node.path(paths.PROGRAM).exists()) == (False, True)
    node.write(CONTAINERD, intact)
    assert states(run(cluster, steps=HostConfig.rollback)) == ["changed"]
    assert not node.path(paths.PROGRAM).exists()


def test_a_rollback_whose_restart_is_held_back_keeps_the_program(cluster, remote):
    run(cluster)
    just_before(remote, "execute", lambda: remote.node.run_pod(gpu=True))
    outcome = run(cluster, steps=HostConfig.rollback, reboot=False)["a"]
    assert f"remove {paths.PROGRAM}" in outcome["pending"]
    assert remote.node.path(paths.PROGRAM).exists()


@pytest.mark.parametrize("damage", ["", '{"version": 1, "housek'])
def test_a_damaged_plan_does_not_block_a_rollback(cluster, remote, damage):
    before = remote.node.persistent_files()
    run(cluster)
    remote.node.write(paths.PLAN, damage)
    assert states(run(cluster, steps=HostConfig.rollback)) == ["changed"]
    assert remote.node.persistent_files() == before


def test_a_rollback_of_a_node_that_is_switched_off_is_checked(cluster, remote):
    tiers_only = {"cpus": {"partition": False}}
    run(cluster, tiers_only)
    remote.node.write(paths.SWITCHED_OFF, "")
    run(cluster, steps=HostConfig.rollback)
    assert "check a" in cluster.events


def test_a_node_whose_gpu_pods_are_unknown_says_why_it_waits(cluster, remote):
    remote.node.add_gpu()
    remote.node.run_pod()
    remote.node.write(checkpoints.DEVICES, "{")
    forecast = surveyed(cluster, drain=False).outcomes()["a"].notes
    for notes in (forecast, run(cluster, drain=False)["a"]["notes"]):
        assert "every pod counts as a GPU pod" in notes[0]
        assert checkpoints.DEVICES in notes[0]
    assert (restarts(remote.node), cluster.events) == ([], [])


@pytest.mark.parametrize(
    ("drain", "gpu_pods"), [(True, "defer"), (False, "defer"), (False, "evict")]
)
def test_a_slurm_job_defers_a_reboot_and_nothing_is_changed(cluster, remote, drain, gpu_pods):
    remote.node.run_slurm_job()
    before = remote.node.persistent_files()
    outcome = run(cluster, drain=drain, gpu_pods=gpu_pods)["a"]
    assert (outcome["state"], cluster.events, remote.node.commands) == ("pending", [], [])
    assert "the Slurm job 4711" in outcome["notes"][0]
    assert remote.node.persistent_files() == before


def test_a_node_that_was_not_drained_after_all_is_not_rebooted(cluster, remote):
    remote.node.run_pod(name="web")
    outcome = run(cluster, drain=False)["a"]
    assert (outcome["state"], cluster.events) == ("pending", [])
    assert "the pod web" in outcome["notes"][0]


def test_without_a_reboot_a_first_apply_drains_nothing(cluster, remote):
    remote.node.run_pod(name="web")
    outcome = run(cluster, reboot=False)["a"]
    assert cluster.events == ["check a"]
    assert "restart nodetune-agent.service" in outcome["changes"]
    assert {"boot_args", "irqs", "slices", "kubelet"} <= remote.check_scope["pending"]
    assert "agent" not in remote.check_scope["pending"]
