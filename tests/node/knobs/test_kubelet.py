import pytest
import yaml

from nodetune.model import paths
from nodetune.node.apply.scheduling import Consent
from nodetune.node.knobs.knob import DesiredState
from tests.stand_ins.node import CHECKPOINT, KUBELET_CONFIG

DROP_IN = "/etc/kubernetes/kubelet.conf.d/90-nodetune.conf"


def kubelet_commands(node):
    return [command for command in node.commands if "kubelet" in command]


def test_a_checkpoint_of_the_other_policy_is_moved_with_the_kubelet_stopped(node):
    before = node.read(CHECKPOINT)
    node.apply()
    assert kubelet_commands(node) == [
        "systemctl stop kubelet.service",
        "systemctl restart kubelet.service",
    ]
    assert not node.path(CHECKPOINT).exists()
    assert node.read(f"{CHECKPOINT}.nodetune-old") == before
    node.checkpoint("static", "0-7")
    node.rollback()
    assert not node.path(CHECKPOINT).exists()


@pytest.mark.parametrize(
    ("shared", "held", "kept"),
    [
        ("0-7", {}, True),
        ("0,2-4,6-7", {"a": "1,5"}, True),
        ("1-3,5-7", {"a": "0,4"}, False),
        ("0-15", {}, False),
    ],
    ids=["matching", "matching with a pod", "a pod on reserved CPUs", "other hardware"],
)
def test_only_a_matching_checkpoint_is_left(node, shared, held, kept):
    node.checkpoint("static", shared, **held)
    node.apply()
    assert node.path(CHECKPOINT).exists() == kept


def test_under_running_pods_nothing_of_the_kubelets_changes_without_consent(node):
    node.run_pod()
    assert any(change.startswith("restart kubelet") for change in node.apply()[1])
    assert kubelet_commands(node) == []
    assert not node.path(DROP_IN).exists()
    assert node.path(CHECKPOINT).exists()
    node.converge(node.desired(), Consent.GIVEN)
    assert node.path(DROP_IN).exists()


def test_a_rollback_that_waits_leaves_the_boot_unit_to_finish_it(node):
    node.apply()
    node.run_pod()
    assert f"remove {paths.PROGRAM}" in node.rollback()[1]
    assert not node.path(paths.PLAN).exists()
    node.converge(DesiredState(None), Consent.GIVEN)
    assert not node.path(paths.PROGRAM).exists()


def test_reserved_cgroups_are_cleared_unless_they_are_enforced(node):
    node.write(KUBELET_CONFIG, "systemReservedCgroup: /system\nkubeReservedCgroup: /runtime\n")
    node.apply()
    settings = node.platform().kubelet.settings()
    assert (settings["systemReservedCgroup"], settings["kubeReservedCgroup"]) == ("", "")
    node.write(
        KUBELET_CONFIG, "kubeReservedCgroup: /a\nenforceNodeAllocatable: [pods, kube-reserved]"
    )
    assert "take kube-reserved out of enforceNodeAllocatable" in node.problems()


@pytest.mark.parametrize("flag", ["--cpu-manager-policy=none", "--cpu_manager_policy none"])
def test_a_flag_that_beats_our_file_is_named(node, flag):
    node.write("/var/lib/kubelet/kubeadm-flags.env", f'KUBELET_KUBEADM_ARGS="--v=2 {flag}"\n')
    assert "overruled by its flag --cpu-manager-policy=none" in node.problems()


def test_a_single_reserved_cpu_is_a_string(node):
    for cpu in (0, 4):
        node.write(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", str(cpu))
    node.apply(cpus={"housekeeping": 0})
    assert yaml.safe_load(node.read(DROP_IN))["reservedSystemCPUs"] == "0"


def test_our_settings_survive_a_replaced_configuration(node):
    node.apply()
    node.write(KUBELET_CONFIG, "cpuManagerPolicy: none\n")
    assert node.platform().kubelet.settings()["cpuManagerPolicy"] == "static"


def test_a_kubelet_with_its_own_drop_in_folder_keeps_its_flags(node):
    node.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--config-dir=/etc/k\n")
    node.write("/etc/k/99-existing.conf", "reservedSystemCPUs: '7'\n")
    assert "overruled by a later drop-in" in node.problems()
    node.apply()
    assert node.read("/etc/default/kubelet") == "KUBELET_EXTRA_ARGS=--config-dir=/etc/k\n"
    assert node.path("/etc/k/90-nodetune.conf").exists()


def test_a_configuration_that_arrives_with_the_join_works_and_is_no_drift(node):
    node.path(KUBELET_CONFIG).unlink()
    node.apply()
    node.write(KUBELET_CONFIG, "staticPodPath: /manifests\nkubeReservedCgroup: /runtime\n")
    settings = node.platform().kubelet.settings()
    assert (settings["staticPodPath"], settings["kubeReservedCgroup"]) == ("/manifests", "")
    assert node.apply()[0] == []
