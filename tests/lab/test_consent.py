"""A GPU pod that starts between planning and acting. The tests are steps, in order, on one node.

The kubelet allocates the GPU, from a stand-in device plugin, and has its root in another folder.
"""

import json

import pytest

from tests.lab.node import GPU, MANIFESTS, manifest
from tests.lab.saved_states import STOCK

ROOT = "/srv/kubelet"
# irqbalance is restarted after the last snapshot of a run, and before containerd and the kubelet.
START_WITH_IRQBALANCE = {
    "/root/start-trainer": f"""
        [ ! -e /root/trainer.json ] || mv /root/trainer.json {MANIFESTS}
        until [ -s /run/notes/trainer ]; do sleep 1; done
    """,
    "/run/systemd/system/irqbalance.service.d/trainer.conf": """
        [Service]
        TimeoutStartSec=300
        ExecStartPre=+/bin/sh /root/start-trainer
    """,
}
UNDISTURBED = f"""
cat /proc/sys/kernel/random/boot_id {ROOT}/cpu_manager_state
systemctl show -p InvocationID kubelet containerd
"""
PENDING = ("restart containerd.service", "restart kubelet.service")


@pytest.fixture(scope="module")
def lab(boot):
    node = boot(STOCK)
    node.write({"/etc/default/kubelet": f"KUBELET_EXTRA_ARGS=--root-dir={ROOT}\n"})
    node.run("systemctl restart kubelet")
    node.wait_for_kubelet()
    node.start_device_plugin()
    node.write(START_WITH_IRQBALANCE)
    node.run("systemctl daemon-reload")
    return node


@pytest.fixture
def late_trainer(lab):
    """No pod runs now. The trainer starts when nodetune next restarts irqbalance."""
    lab.remove_pods()
    lab.write({"/root/trainer.json": json.dumps(manifest("trainer", resources=GPU))})
    before = lab.run(UNDISTURBED)
    yield
    assert lab.run(UNDISTURBED) == before
    assert "populated 1" in lab.run(f"cat {lab.first_act('trainer')[2]}/cgroup.events")


def test_apply_neither_restarts_nor_reboots_under_it(lab, late_trainer):
    assert lab.nodetune("status")["pods"] == []
    result = lab.nodetune("apply", "--reboot", "--yes", expect=3)
    assert {*PENDING} <= {change.partition(" (")[0] for change in result["pending"]}
    assert not [change for change in result["changes"] if change.startswith((*PENDING, "reboot"))]


def test_the_agent_knows_it_from_the_kubelets_checkpoint_alone(lab):
    assert lab.run(f"ls {ROOT}/pod-resources; ls {ROOT} | grep -c device-plugins || true") == (
        "kubelet.sock\n0\n"
    )
    lab.wait_for("grep trainer /run/nodetune-agent/status.json")
    [trainer] = lab.nodetune("status", expect=3)["pods"]
    assert (trainer["gpu"], trainer["tier"]) == (True, "critical")


def test_a_pyinfra_deploy_leaves_the_restarts_pending(lab, late_trainer):
    lab.run("sed -i /^IRQBALANCE_BANNED/d /etc/default/irqbalance")
    done = lab.tool("pyinfra", "-y", lab.inventory, "deploys/tune.py")
    assert done.returncode == 0, done.stderr
    for restart in PENDING:
        assert f"pending: {restart}" in done.stderr
