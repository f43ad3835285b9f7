"""What earlier releases left on a node. tests/release upgrades whole nodes that they tuned."""

import re
import shutil

import pytest

from nodetune.files.rendering import render
from nodetune.model import paths
from nodetune.node.knobs.claims import Claims
from nodetune.node.recorder import knob as recorder_knob
from tests.node.kubelet.test_nodeadm import FOLDER, Eks
from tests.stand_ins import checkpoints
from tests.stand_ins.nodeadm import node_config

RECORDER_UNIT_FILE = f"{paths.UNIT_FOLDER}/{paths.RECORDER_UNIT}"


def test_the_first_releases_node_configs_go_without_a_restart(node):
    eks = Eks(node)
    node.apply()
    eks.launch()
    for knob in ("kubelet", "containerd"):
        claims = Claims(node.platform(), knob)
        claims.file(f"{FOLDER}/90-nodetune-{knob}.yaml", node_config())
        node.execute(claims.changes()[:1])
    assert len(list(node.path(FOLDER).iterdir())) == 2
    node.run_pod(gpu=True)
    done, pending = node.apply()
    assert [change for change in done + pending if "restart" in change] == []
    assert list(node.path(FOLDER).iterdir()) == []


def test_the_samplers_unit_gains_chroot_only_under_the_operators_driver(node):
    unit, granted = f"{paths.UNIT_FOLDER}/{paths.GPU_UNIT}", "BoundingSet=CAP_SYS_CHROOT"
    node.apply()
    assert granted in node.read(unit)
    node.write(unit, node.read(unit).replace(granted, "BoundingSet="))
    for on_the_host in ("true", "false"):
        node.write("/run/nvidia/validations/driver-ready", f"IS_HOST_DRIVER={on_the_host}\n")
        node.apply()
        assert (granted in node.read(unit)) == (on_the_host == "false")


@pytest.mark.parametrize("has_gpu_pod", [False, True])
def test_the_recorders_unit_gains_its_memlock_limit_and_never_waits_for_a_reload(
    node, monkeypatch, has_gpu_pod
):
    stock = node.persistent_files()
    with monkeypatch.context() as earlier:
        unit = re.sub(r"LimitMEMLOCK.*\n", "", render(paths.RECORDER_UNIT))
        earlier.setattr(recorder_knob, "render", lambda name: unit)
        node.apply()
        node.reboot()
        node.apply()
    uid = node.run_pod(gpu=has_gpu_pod)
    done, pending = node.apply()
    assert ("reload systemd" in done, pending) == (not has_gpu_pod, [])
    assert "LimitMEMLOCK" in node.read(RECORDER_UNIT_FILE)
    shutil.rmtree(node.path(node.pod_cgroup(uid)))
    node.path(checkpoints.DEVICES).unlink(missing_ok=True)
    assert node.apply() == ([], [])
    node.rollback()
    assert node.persistent_files() == stock
