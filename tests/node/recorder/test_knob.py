"""The flight recorder's unit, and its history."""

import re
import shutil

import pytest

from nodetune.files.rendering import render
from nodetune.model import paths
from nodetune.node.recorder import knob
from tests.stand_ins import checkpoints

UNIT_FILE = f"{paths.UNIT_FOLDER}/{paths.RECORDER_UNIT}"


def test_turning_it_off_stops_it_and_keeps_the_history(node):
    node.apply()
    assert node.platform().is_running(paths.RECORDER_UNIT)
    node.write(paths.HISTORY, "a week")
    node.apply(recorder={"enabled": False})
    assert not node.platform().is_running(paths.RECORDER_UNIT)
    assert (node.path(UNIT_FILE).exists(), node.read(paths.HISTORY)) == (False, "a week")
    node.rollback()
    assert not node.path(paths.RECORDER_FOLDER).exists()


def test_a_profile_that_never_had_it_leaves_nothing(node):
    node.apply(recorder={"enabled": False})
    assert not node.path(paths.RECORDER_FOLDER).exists()
    assert not node.path(UNIT_FILE).exists()


def test_its_rings_are_not_held_to_an_allowance_that_others_share(node):
    node.apply()
    assert "\nLimitMEMLOCK=infinity\n" in node.read(UNIT_FILE)


@pytest.mark.parametrize("has_gpu_pod", [False, True])
def test_a_unit_without_that_limit_gets_it_and_never_waits_for_a_reload(
    node, monkeypatch, has_gpu_pod
):
    stock = node.persistent_files()
    with monkeypatch.context() as earlier:
        unit = re.sub(r"LimitMEMLOCK.*\n", "", render(paths.RECORDER_UNIT))
        earlier.setattr(knob, "render", lambda name: unit)
        node.apply()
        node.reboot()
        node.apply()
    uid = node.run_pod(gpu=has_gpu_pod)
    done, pending = node.apply()
    assert ("reload systemd" in done, pending) == (not has_gpu_pod, [])
    assert "LimitMEMLOCK" in node.read(UNIT_FILE)
    shutil.rmtree(node.path(node.pod_cgroup(uid)))
    node.path(checkpoints.DEVICES).unlink(missing_ok=True)
    assert node.apply() == ([], [])
    node.rollback()
    assert node.persistent_files() == stock
