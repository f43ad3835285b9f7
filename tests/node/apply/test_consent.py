"""A pod that starts after the changes were worked out is as safe as one that was there."""

import pytest

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.apply.scheduling import Consent, schedule
from tests.stand_ins.node import CHECKPOINT

KUBELET = "restart kubelet.service"
CONTAINERD = "restart containerd.service"
CONFIRM = "undo the kubelet's change unless it comes back healthy"


def held_of(node, steps):
    """Executes the steps, and returns what was held back, but for the host's confinement."""
    held = [(step, step.now[i]) for step in steps for i in node.execute(step.now).held]
    return [str(change).partition(" (")[0] for step, change in held if not step.knob.disturbs]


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
    ("consent", "gpu", "held"),
    [
        (Consent.NONE, False, [KUBELET, CONFIRM]),
        (Consent.NONE, True, [CONTAINERD, KUBELET, CONFIRM]),
        (Consent.GIVEN, True, []),
    ],
)
def test_consent_travels_with_the_changes(node, consent, gpu, held):
    steps = schedule(node.platform(), node.desired(), consent)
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


def test_our_own_pod_is_work_if_it_holds_a_gpu(node):
    steps = schedule(node.platform(), node.desired())
    node.write("/run/nodetune-session-0a1b/pod-uid", node.run_pod(gpu=True))
    assert held_of(node, steps) == [CONTAINERD, KUBELET, CONFIRM]


def test_work_that_starts_after_planning_keeps_the_host_where_it_is(node):
    steps, irq = schedule(node.platform(), node.desired()), "/proc/irq/24/smp_affinity_list"
    node.run_slurm_job()
    held_of(node, steps)
    assert node.read(irq) == "0-7\n"
    assert irq not in node.platform().ledger.entries
