"""Configuration that arrives after nodetune's, and what the kubelet then starts with."""

import json
import shutil

import pytest

from nodetune.fleet.status import HostStatus
from nodetune.model import paths
from nodetune.node.apply.local.pre_start import judge
from tests.stand_ins.node import CHECKPOINT, KUBELET_CONFIG
from tests.stand_ins.starts import MEMORY_CHECKPOINT, Starts
from tests.verify.stand_in_host import StandInHost

ARGS = "/etc/default/kubelet"
UNITS = "/usr/lib/systemd/system"
ENFORCED = "kubeReservedCgroup: /runtime\nenforceNodeAllocatable: [pods, kube-reserved]\n"


def policy(settings):
    assert settings, "the kubelet does not start"
    return settings.get("cpuManagerPolicy", "none")


def tuned(node, **tables):
    node.apply(**tables)
    starts = Starts(node, ARGS, f"--config={KUBELET_CONFIG}")
    assert policy(starts.restart()) == "static"
    return starts


@pytest.fixture
def starts(node):
    return tuned(node)


def test_a_start_with_nothing_new_changes_nothing(node, starts):
    before = node.persistent_files(), node.read(paths.LEDGER), node.read(CHECKPOINT)
    starts.boot()
    starts.restart()
    assert (node.persistent_files(), node.read(paths.LEDGER), node.read(CHECKPOINT)) == before
    assert starts.left_out() == ""


def test_a_join_that_contradicts_us_starts_without_us_until_the_cause_is_gone(node, starts):
    node.write(KUBELET_CONFIG, ENFORCED)
    settings = starts.restart()
    assert (policy(settings), settings["kubeReservedCgroup"], starts.tries) == (
        "none",
        "/runtime",
        1,
    )
    status = HostStatus.of(node.platform(), None).as_json()
    assert "enforceNodeAllocatable" in status["left_out"][0]
    assert KUBELET_CONFIG in status["left_out"][0]
    assert (status["state"], status["warnings"]) == ("drifted", status["left_out"])
    node.write(KUBELET_CONFIG, "maxPods: 30\n")
    assert (policy(starts.restart()), starts.left_out()) == ("static", "")


def test_verify_says_what_was_left_out(node):
    host = StandInHost.tuned(node)
    node.write(paths.left_out("kubelet.service"), "kubelet.service started without this\n")
    assert host.failures() == {"no_setting_was_left_out": "kubelet.service started without this"}


def test_only_the_part_that_is_contradicted_is_left_out(node):
    starts = tuned(node, kubelet={"config": {"maxPods": 50}, "topology_policy": "restricted"})
    node.write(ARGS, "KUBELET_EXTRA_ARGS=--max-pods=30\n")
    settings = starts.restart()
    assert (policy(settings), settings["topologyManagerPolicy"]) == ("static", "restricted")
    assert "without the profile's kubelet.config: " in starts.left_out()
    node.apply(kubelet={"topology_policy": "restricted"})
    assert starts.left_out() == ""


@pytest.mark.parametrize("pods", [False, True])
def test_a_script_that_replaces_the_extra_arguments_loses_nothing(node, starts, pods):
    node.checkpoint("static", "0,2-4,6-7", pod="1,5")
    held = node.read(CHECKPOINT)
    if pods:
        node.run_pod()
    node.write(ARGS, "KUBELET_EXTRA_ARGS=--max-pods=30\n")
    settings = starts.restart()
    assert (policy(settings), settings["maxPods"], node.read(CHECKPOINT)) == ("static", "30", held)


def test_a_drop_in_folder_of_the_users_outlasts_our_settings(node, starts):
    node.write("/etc/site/10-site.conf", ENFORCED)
    node.write(ARGS, "KUBELET_EXTRA_ARGS=--config-dir=/etc/site\n")
    assert starts.restart()["kubeReservedCgroup"] == "/runtime"


def test_our_folder_stays_where_the_join_names_it(node, starts):
    named = "--config-dir=/etc/kubernetes/kubelet.conf.d"
    node.write("/var/lib/kubelet/kubeadm-flags.env", f"KUBELET_KUBEADM_ARGS={named}\n")
    node.write(KUBELET_CONFIG, ENFORCED)
    starts.flags += (named,)
    assert (policy(starts.restart()), starts.tries) == ("none", 1)


def test_k3s_is_judged_at_its_first_start_and_again_with_a_new_configuration(node):
    node.stop("kubelet.service")
    node.write(f"{UNITS}/k3s.service", "[Service]\nExecStart=/usr/local/bin/k3s server\n")
    node.path(paths.enabling_link("k3s.service")).symlink_to(f"{UNITS}/k3s.service")
    node.facts |= {"nri": "on", "kubelet_version": "k3s version v1.33.1+k3s1"}
    node.apply()
    assert node.path(f"{paths.UNIT_FOLDER}/k3s.service.d/zzz-nodetune-start.conf").exists()
    starts = Starts(node)
    starts.restart("k3s.service")
    [drop_in] = node.path("/var/lib/rancher").rglob("*nodetune.conf")
    assert starts.left_out() == ""
    node.write("/etc/rancher/k3s/config.yaml", "kubelet-arg: [cpu-manager-policy=none]\n")
    starts.restart("k3s.service")
    assert ("/etc/rancher/k3s/config.yaml" in starts.left_out(), drop_in.exists()) == (True, False)


def test_a_runtime_that_keeps_exiting_starts_without_our_key(node, starts):
    node.write(f"{paths.STARTS}/containerd.service.exits", "1\n2\n")
    platform, root = starts.platform(), str(node.root)
    judge(platform, "containerd.service", node.executor(), lambda _: "containerd: no NRI", root)
    assert "nri" not in node.read("/etc/containerd/config.toml")
    assert "/etc/containerd/config.toml (containerd: no NRI)" in starts.left_out()


def test_under_pods_what_was_left_out_waits(node, starts):
    node.write(KUBELET_CONFIG, ENFORCED)
    starts.restart()
    node.run_pod()
    node.write(KUBELET_CONFIG, "maxPods: 30\n")
    assert (policy(starts.restart()), bool(starts.left_out())) == ("none", True)


def test_under_pods_a_change_that_waits_for_consent_goes_on_waiting(node, starts):
    node.run_pod()
    assert node.apply(kubelet={"topology_policy": "restricted"})[1]
    assert starts.restart().get("topologyManagerPolicy") != "restricted"


def test_under_pods_the_policy_goes_only_once_the_kubelet_has_exited_on_it(node, starts):
    node.run_pod()
    node.write(KUBELET_CONFIG, "cgroupRoot: /other\n")
    assert policy(starts.restart()) == "static"
    node.write(KUBELET_CONFIG, ENFORCED)
    assert (policy(starts.restart()), starts.tries) == ("none", 2)


def test_under_pods_exits_for_an_unknown_cause_cost_no_checkpoint(node, starts):
    node.run_pod()
    node.checkpoint("static", "0,2-4,6-7", pod="1,5")
    held, starts.unforeseen = node.read(CHECKPOINT), lambda settings: "no space left on device"
    assert starts.restart() is None
    assert (node.read(CHECKPOINT), starts.left_out()) == (held, "")


def test_an_unforeseen_exit_on_a_node_that_never_had_a_checkpoint(node):
    node.path(CHECKPOINT).unlink()
    node.apply()
    starts = Starts(node, ARGS, f"--config={KUBELET_CONFIG}")
    starts.unforeseen = lambda settings: policy(settings) == "static" and "unheard-of option"
    for _ in range(2):
        starts.boot()
        assert (policy(starts.restart()), starts.tries) == ("none", 3)
        assert "nodetune.conf" in starts.left_out()
        assert "unheard-of option" in starts.left_out()
    starts.unforeseen = lambda settings: None
    starts.boot()
    assert (policy(starts.restart()), starts.left_out()) == ("static", "")


@pytest.mark.parametrize("tries", [3, 4, 5, 6])
@pytest.mark.parametrize("error", ["unable to load bootstrap kubeconfig", "port 10250 is in use"])
def test_exits_that_we_did_not_cause_leave_nothing_out(starts, error, tries):
    starts.unforeseen = lambda settings: error
    assert starts.restart(most=tries) is None
    starts.unforeseen = lambda settings: None
    assert (policy(starts.restart()), starts.left_out()) == ("static", "")


@pytest.mark.parametrize("stage", ["boot", "restart"])
def test_the_memory_checkpoint_is_moved_aside_when_a_numa_nodes_memory_shifts(node, starts, stage):
    node.write(KUBELET_CONFIG, "memoryManagerPolicy: Static\n")
    starts.restart()
    before = node.read(MEMORY_CHECKPOINT)
    node.path(f"{MEMORY_CHECKPOINT}.nodetune-old").unlink()
    getattr(starts, stage)()
    assert not node.path(f"{MEMORY_CHECKPOINT}.nodetune-old").exists()
    starts.set_memory(starts.kib - 4)
    getattr(starts, stage)()
    assert node.read(f"{MEMORY_CHECKPOINT}.nodetune-old") == before
    assert (policy(starts.restart()), starts.tries) == ("static", 1)


@pytest.mark.parametrize(("pages", "kept"), [(2, True), (3, False)])
def test_huge_pages_count_as_a_numa_nodes_memory(node, starts, pages, kept):
    node.write(KUBELET_CONFIG, "memoryManagerPolicy: Static\n")
    tables = {"memory": {"total": starts.kib << 10}, "hugepages-2Mi": {"total": 4 << 20}}
    state = {"policyName": "Static", "machineState": {"0": {"memoryMap": tables}}}
    node.write(MEMORY_CHECKPOINT, json.dumps(state))
    node.write(
        "/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages", f"{pages}\n"
    )
    starts.boot()
    assert node.path(MEMORY_CHECKPOINT).exists() == kept


@pytest.fixture
def aks(node):
    """An image that has booted as far as AgentBaker's ensureKubelet."""
    shutil.rmtree(node.path(f"{UNITS}/kubelet.service.d"))
    command = (
        "/opt/bin/kubelet \\\n  --enable-server \\\n  $KUBELET_CONFIG_FILE_FLAGS $KUBELET_FLAGS"
    )
    node.write(
        f"{UNITS}/kubelet.service", f"[Service]\nEnvironmentFile={ARGS}\nExecStart={command}\n"
    )
    for path in (ARGS, CHECKPOINT):
        node.path(path).unlink()
    node.apply()
    starts = Starts(node)
    starts.boot()
    return starts


def provision(node, flags):
    node.write(ARGS, f"KUBELET_FLAGS={flags}\nKUBELET_REGISTER_SCHEDULABLE=true\n")
    return node.read(ARGS)


def test_our_flags_hold_when_aks_provisioning_rewrites_them(node, aks):
    theirs = provision(node, "--max-pods=30 --kube-reserved-cgroup=/kubelet.slice")
    settings = aks.restart()
    assert (policy(settings), settings["maxPods"], aks.left_out()) == ("static", "30", "")
    node.rollback()
    assert node.read(ARGS) == theirs


def test_aks_keeps_the_cgroups_that_it_enforces(node, aks):
    theirs = provision(
        node,
        "--enforce-node-allocatable=pods,kube-reserved,system-reserved "
        "--kube-reserved-cgroup=/kubereserved.slice --system-reserved-cgroup=/system.slice",
    )
    assert (policy(aks.restart()), aks.tries, node.read(ARGS)) == ("none", 1, theirs)
    assert "kube-reserved" in aks.left_out()


def test_an_edit_beside_our_flags_on_aks_leaves_them_ours(node, aks):
    provision(node, "--max-pods=30")
    aks.restart()
    node.write(ARGS, node.read(ARGS).replace("=30", "=40"))
    aks.restart()
    node.rollback()
    assert node.read(ARGS).splitlines()[0] == 'KUBELET_FLAGS="--max-pods=40"'
