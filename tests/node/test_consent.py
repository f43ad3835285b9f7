"""A pod that starts after the changes were worked out is as safe as one that was there."""

import pytest

from nodetune.errors import NodetuneError
from nodetune.knobs import Disturb, schedule
from nodetune.model import paths
from nodetune.node import commands, lock
from tests.stand_ins.node import CHECKPOINT

KUBELET = "restart kubelet.service"
CONTAINERD = "restart containerd.service"
CONFIRM = "undo the kubelet's change unless it comes back healthy"


def held_of(node, steps):
    held = [step.now[i] for step in steps for i in node.execute(step.now).held]
    return [str(change).partition(" (")[0] for change in held]


def test_a_gpu_pod_that_starts_after_planning_holds_every_restart(node):
    steps, checkpoint = schedule(node.platform(), node.desired()), node.read(CHECKPOINT)
    node.run_pod(gpu=True)
    assert held_of(node, steps) == [CONTAINERD, KUBELET, CONFIRM]
    assert not [
        line for line in node.commands if line.endswith(("kubelet.service", "containerd.service"))
    ]
    assert node.read(CHECKPOINT) == checkpoint
    of_the_kubelet = [path for path in node.platform().ledger.entries if "kubelet" in path]
    assert of_the_kubelet == [f"{paths.UNIT_FOLDER}/kubelet.service.d/zzz-nodetune-start.conf"]
    done, pending = node.apply()
    assert done == []
    assert {CONTAINERD, KUBELET} <= {change.partition(" (")[0] for change in pending}


@pytest.mark.parametrize(
    ("disturb", "gpu", "held"),
    [
        (Disturb.WHEN_ABSENT, False, [KUBELET, CONFIRM]),
        (Disturb.SPARE_GPU_PODS, False, []),
        (Disturb.SPARE_GPU_PODS, True, [CONTAINERD, KUBELET, CONFIRM]),
        (Disturb.ALWAYS, True, []),
    ],
)
def test_consent_travels_with_the_changes(node, disturb, gpu, held):
    steps = schedule(node.platform(), node.desired(), disturb)
    node.run_pod(gpu=gpu)
    assert held_of(node, steps) == held


def test_a_reload_of_systemd_waits_for_a_gpu_pod_that_starts_after_planning(node):
    node.apply()
    steps = schedule(node.platform(), node.desired(tiers={"gate": "strict"}))
    node.run_pod(gpu=True)
    assert held_of(node, steps) == ["reload systemd"]
    assert "systemctl daemon-reload" not in node.commands
    assert "reload systemd" in node.apply(tiers={"gate": "strict"})[1]


def test_a_pod_that_starts_as_the_kubelet_stops_keeps_its_checkpoint(node):
    checkpoint = node.read(CHECKPOINT)
    node.on_command = lambda line: line == "systemctl stop kubelet.service" and node.run_pod()
    assert held_of(node, schedule(node.platform(), node.desired())) == [KUBELET, CONFIRM]
    assert node.read(CHECKPOINT) == checkpoint
    assert node.platform().is_running("kubelet.service")
    assert not node.path("/etc/kubernetes/kubelet.conf.d").exists()


def test_a_pod_that_starts_after_the_restart_does_not_hold_up_its_confirmation(node):
    node.on_command = lambda line: line == "systemctl restart kubelet.service" and node.run_pod()
    assert held_of(node, schedule(node.platform(), node.desired())) == []
    assert not node.path(paths.KUBELET_BACKUP).exists()


def test_files_for_a_stopped_kubelet_are_not_written_once_it_runs_pods(node):
    node.stop("kubelet.service")
    steps, checkpoint = schedule(node.platform(), node.desired()), node.read(CHECKPOINT)
    node.start("kubelet.service")
    node.run_pod(gpu=True)
    with pytest.raises(NodetuneError, match="started pods during this run"):
        held_of(node, steps)
    assert node.read(CHECKPOINT) == checkpoint


@pytest.mark.parametrize(
    ("gpu", "evict", "reboots"), [(False, False, True), (True, False, False), (True, True, True)]
)
def test_the_node_itself_refuses_a_reboot_under_a_gpu_pod(node, monkeypatch, gpu, evict, reboots):
    ran = []
    monkeypatch.setattr(commands, "run", ran.append)
    node.run_pod(gpu=gpu)
    assert lock.reboot(evict, str(node.root)) == reboots
    assert len(ran) == reboots


@pytest.mark.parametrize(
    ("name", "gpu", "held"),
    [
        ("nodetune-connector-0a1b", False, []),
        ("nodetune-tuner-x7k2p", False, []),
        ("nodetune-7d9f-x7k2p", False, [KUBELET, CONFIRM]),
        ("nodetune-connector-0a1b", True, [CONTAINERD, KUBELET, CONFIRM]),
    ],
)
def test_our_own_pods_need_no_consent_unless_they_hold_a_gpu(node, name, gpu, held):
    steps = schedule(node.platform(), node.desired())
    node.run_pod(gpu=gpu, name=name)
    assert held_of(node, steps) == held
