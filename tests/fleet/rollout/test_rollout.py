"""The order of a rollout, on stand-ins. tests/lab has it against a real cluster."""

import os
import signal

import gevent

from nodetune.cli.change.report import checks_line
from nodetune.fleet import interrupt
from nodetune.fleet.rollout import batches, drain
from nodetune.fleet.rollout.pods import PodInfo
from nodetune.model import paths
from nodetune.model.errors import InputError, NodetuneError
from tests.fleet.rollout.running import finish, just_before, run, states, surveyed

TRAINER = PodInfo("jobs", "trainer", 1000, has_gpu=True, owner="Job")


def test_a_failed_canary_stays_cordoned_and_holds_up_every_run_until_it_passes(cluster):
    cluster.unhealthy = {"a"}
    for events in (["cordon a", "reboot a", "check a"], ["check a"]):
        outcomes = run(cluster, max_unavailable=3)
        assert (states(outcomes), cluster.events) == (["failed", "pending", "pending"], events)
        assert outcomes["a"]["cordoned"]
    cluster.unhealthy = set()
    assert states(run(cluster)) == ["unchanged", "changed", "changed"]
    assert cluster.events[:6] == [
        "check a",
        "uncordon a",
        "cordon b",
        "reboot b",
        "check b",
        "uncordon b",
    ]
    assert (states(run(cluster)), cluster.events) == (["unchanged"] * 3, [])


def test_failed_checks_hold_up_the_next_run_without_a_cluster_too(cluster):
    cluster.unhealthy = {"a"}
    for _ in range(2):
        assert states(run(cluster, drain=False)) == ["failed", "pending", "pending"]
    assert cluster.events == ["check a"]


def test_an_unreachable_host_counts_against_max_unavailable(cluster):
    cluster.remotes["a"].reachable = False
    assert "--max-unavailable is taken up by a" in run(cluster)["b"]["notes"][-1]
    assert cluster.events == []
    assert states(run(cluster, max_unavailable=2)) == ["failed", "changed", "changed"]


def test_a_silent_host_and_another_runs_cordon_take_up_a_place_each(cluster, monkeypatch):
    cluster.cordon("c")
    outside_the_inventory = cluster.node("c")
    del cluster.remotes["c"]
    cluster_nodes = [cluster.node("a"), cluster.node("b"), outside_the_inventory]
    monkeypatch.setattr(cluster, "nodes", lambda: cluster_nodes)
    cluster.remotes["a"].reachable = False
    assert "taken up by c, a" in run(cluster, max_unavailable=2)["b"]["notes"][-1]
    assert states(run(cluster, max_unavailable=3)) == ["failed", "changed"]


def test_a_host_that_is_both_cordoned_and_silent_takes_up_one_place(cluster):
    cluster.cordon("a")
    cluster.remotes["a"].reachable = False
    assert states(run(cluster, max_unavailable=2)) == ["failed", "changed", "changed"]


def test_gpu_pods_defer_a_node_unless_they_may_be_evicted(cluster):
    cluster.pods["a"] = [TRAINER, PodInfo("kube-system", "cni", 100, owner="DaemonSet")]
    before = cluster.remotes["a"].node.persistent_files()
    outcomes = run(cluster)
    assert states(outcomes) == ["pending", "changed", "changed"]
    assert "deferred, because it runs the GPU pods jobs/trainer" in outcomes["a"]["notes"][0]
    assert cluster.remotes["a"].node.persistent_files() == before
    run(cluster, gpu_pods="evict")
    assert cluster.events == ["cordon a", "evict trainer", "reboot a", "check a", "uncordon a"]


def test_an_awaited_gpu_pod_ends_by_itself(cluster, monkeypatch):
    cluster.pods["a"] = [TRAINER]
    monkeypatch.setattr(drain.time, "sleep", lambda seconds: cluster.pods.clear())
    assert states(run(cluster, gpu_pods="wait")) == ["changed"] * 3
    assert cluster.events[-4:] == ["cordon a", "reboot a", "check a", "uncordon a"]


def test_a_gpu_pod_that_is_bound_just_before_the_cordon_is_not_evicted(cluster):
    cordon = cluster.cordon
    cluster.cordon = lambda name: (cluster.pods.setdefault(name, [TRAINER]), cordon(name))
    assert states(run(cluster)) == ["pending"] * 3
    assert cluster.events[:2] == ["cordon a", "uncordon a"]


def test_a_pod_that_nothing_would_recreate_needs_consent(cluster):
    cluster.pods["a"] = [PodInfo("default", "notebook", 100)]
    assert "default/notebook; see --evict-unmanaged" in run(cluster)["a"]["notes"][0]
    assert states(run(cluster, evict_unmanaged=True))[0] == "changed"


def test_a_restart_alone_gets_a_drain_and_no_reboot(cluster):
    run(cluster)
    cluster.remotes["b"].node.run_pod()
    cluster.pods["b"] = [PodInfo("default", "web", 100, owner="ReplicaSet")]
    assert (
        states(run(cluster, {"kubelet": {"topology_policy": "restricted"}}, reboot=False))
        == ["changed"] * 3
    )
    assert cluster.events == [
        "check a",
        "cordon b",
        "evict web",
        "check b",
        "uncordon b",
        "check c",
    ]


def test_a_joined_node_is_not_rebooted_without_its_cluster(cluster, monkeypatch):
    def no_kubeconfig(kubeconfig, context):
        raise InputError("there is no ~/.kube/config")

    monkeypatch.setattr(batches, "Cluster", no_kubeconfig)
    outcome = run(cluster)["a"]
    assert ("--no-drain" in outcome["error"], outcome["changes"], cluster.events) == (True, [], [])


def test_a_cordoned_host_that_is_still_waiting_takes_up_its_place(cluster):
    cluster.remotes["a"].node.write(paths.CHECKS_FAILED, "")
    cluster.cordon("b")
    run(cluster)
    assert cluster.events.index("uncordon b") < cluster.events.index("cordon a")


def test_a_host_that_failed_its_checks_and_cannot_be_tried_takes_up_its_place(cluster):
    cluster.remotes["a"].node.write(paths.CHECKS_FAILED, "")
    cluster.remotes["a"].node.facts["root"] = False
    assert states(run(cluster, drain=False)) == ["failed", "pending", "pending"]


def test_a_cordon_that_another_run_makes_meanwhile_takes_up_a_place(cluster):
    outside_the_inventory = cluster.remotes.pop("c")
    rolling = surveyed(cluster)
    cluster.remotes["c"] = outside_the_inventory
    just_before(cluster.remotes["a"], "reboot", lambda: cluster.cordon("c"))
    assert "taken up by c" in finish(rolling)["b"]["notes"][-1]
    assert rolling.other_cordons() == ["c"]


def test_a_host_that_needs_a_drain_only_after_the_survey_needs_a_place(cluster):
    run(cluster)
    cluster.remotes["a"].reachable = False
    rolling = surveyed(cluster, {"kubelet": {"topology_policy": "restricted"}})
    cluster.remotes["b"].node.run_pod()
    assert "--max-unavailable is taken up" in finish(rolling)["b"]["notes"][-1]
    assert cluster.events == ["check c"]


def test_the_cordon_of_an_unreachable_host_is_reported(cluster):
    cluster.cordon("a")
    cluster.remotes["a"].reachable = False
    assert run(cluster)["a"]["cordoned"]


def test_a_node_whose_pods_cannot_be_listed_is_not_reported_as_cordoned(cluster):
    def refuse():
        raise NodetuneError("cannot list the pods")

    rolling = surveyed(cluster)
    just_before(cluster, "list_pods", lambda: just_before(cluster, "list_pods", refuse))
    outcome = finish(rolling)["a"]
    assert (outcome["state"], outcome["cordoned"], cluster.events) == ("failed", False, [])


def test_an_unexpected_exception_leaves_the_cordon_and_the_rest_in_the_report(cluster):
    just_before(cluster.remotes["a"], "reboot", lambda: 1 / 0)
    outcomes = run(cluster)
    assert states(outcomes) == ["failed", "pending", "pending"]
    assert "ZeroDivisionError" in outcomes["a"]["error"]
    assert (outcomes["a"]["cordoned"], outcomes["a"]["pending"][0][:6]) == (True, "reboot")


def test_an_interrupted_run_reports_its_cordon_and_the_next_one_resumes(cluster):
    def terminate():
        os.kill(os.getpid(), signal.SIGTERM)
        gevent.sleep(60)

    just_before(cluster.remotes["b"], "await_boot", terminate)
    outcomes = run(cluster)
    assert [outcome["cordoned"] for outcome in outcomes.values()] == [False, True, False]
    assert outcomes["b"]["error"] == "interrupted at the step: rebooting"
    assert "cordon c" not in cluster.events
    interrupt.requested.clear()
    assert states(run(cluster)) == ["unchanged", "changed", "changed"]


def test_a_cordon_that_is_made_while_the_operator_confirms_takes_up_a_place(cluster):
    outside_the_inventory = cluster.remotes.pop("c")
    rolling = surveyed(cluster)
    cluster.remotes["c"] = outside_the_inventory
    cluster.cordon("c")
    assert states(finish(rolling)) == ["pending", "pending"]
    assert cluster.events == ["cordon c"]


def test_nodes_that_cannot_be_listed_again_stop_the_run_and_lose_no_result(cluster):
    def break_listing():
        cluster.nodes = lambda: {}["items"]

    just_before(cluster.remotes["a"], "reboot", break_listing)
    outcomes = run(cluster)
    assert states(outcomes) == ["changed", "failed", "pending"]
    assert "KeyError" in outcomes["b"]["error"]
    assert "cordon b" not in cluster.events


def test_the_checks_of_all_hosts_are_counted(cluster):
    cluster.unhealthy = {"c"}
    finish(rolling := surveyed(cluster))
    assert checks_line(rolling.outcomes()) == "Checks: 2 passed, 1 failed and 0 skipped on 3 hosts."


def test_a_canary_with_a_pending_reboot_is_checked_before_the_next_host_is_touched(cluster):
    cluster.unhealthy = {"a"}
    before = cluster.remotes["b"].node.persistent_files()
    assert states(run(cluster, reboot=False)) == ["failed", "pending", "pending"]
    assert cluster.remotes["b"].node.persistent_files() == before
    cluster.unhealthy = set()
    run(cluster, reboot=False)
    assert cluster.events == ["check a", "check b", "check c"]


def test_a_change_of_the_kubelet_brings_the_gpu_access_probe_into_the_checks(cluster):
    run(cluster)
    run(cluster, {"kubelet": {"topology_policy": "restricted"}})
    assert cluster.remotes["a"].check_scope["gpu_access"]
    run(cluster, {"kubelet": {"topology_policy": "restricted"}, "tiers": {"enabled": False}})
    assert not cluster.remotes["a"].check_scope["gpu_access"]


def test_with_no_profile_a_node_keeps_its_own(cluster):
    run(cluster, {"cpus": {"partition": False}})
    assert (states(run(cluster)), cluster.events) == (["unchanged"] * 3, [])


def test_a_damaged_plan_is_not_replaced_by_the_defaults(cluster):
    run(cluster, {"cpus": {"partition": False}})
    node = cluster.remotes["a"].node
    node.write(paths.PLAN, "{")
    assert "pass --profile" in run(cluster)["a"]["error"]
    assert node.read(paths.PLAN) == "{"
    assert states(run(cluster, {"cpus": {"partition": False}}))[0] == "changed"
