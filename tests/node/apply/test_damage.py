"""Rollback and boot tuning, with a damaged file or after an interrupted run."""

import json
import os

import pytest

from nodetune.fleet.host_config import HostConfig
from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.model.profile import Profile
from nodetune.node.apply import lock
from nodetune.node.apply.local import runner
from nodetune.node.apply.scheduling import Consent, schedule
from nodetune.node.knobs import toolkit
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.linux import files
from tests.stand_ins.kills import killed_at_each_write
from tests.stand_ins.node import StandInNode

CONTAINERD_CONFIG = "/etc/containerd/config.toml"
FLAGS = "/etc/default/kubelet"
NUMA = {"kubelet": {"topology_policy": "single-numa-node"}}
HOST_CONFIG = HostConfig(None, allow_restarts=False, allow_local=False)
DAMAGE = {
    "empty": lambda text: "",
    "cut": lambda text: text[: len(text) // 2],
    "zeroed": lambda text: "\0" * len(text),
    "another shape": lambda text: '{"version": 1, "entries": 3, "profile": []}',
    "nested": lambda text: "[" * 100_000,
}


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr(files, "sync", lambda path: None)


def roll_back(node):
    runner.run_steps(HOST_CONFIG.rollback(node.platform()), node.executor())


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "path", [paths.PLAN, paths.LEDGER, paths.LEDGER_COPY, paths.PROGRAM, paths.KUBELET_BACKUP]
)
def test_no_damaged_file_of_ours_blocks_rollback(node, path, damage):
    before = node.persistent_files()
    node.apply()
    node.write(path, DAMAGE[damage](node.read(path) if node.path(path).exists() else "{}"))
    roll_back(node)
    assert node.persistent_files() == before
    assert not node.path("/var/lib/nodetune").exists()


@pytest.mark.parametrize("damage", ["truncated", "removed"])
def test_rollback_restores_the_pods_with_a_whole_program(node, damage):
    node.apply()
    node.path(paths.PROGRAM).unlink() if damage == "removed" else node.write(paths.PROGRAM, "#!")
    sizes = []
    node.on_command = lambda line: (
        line.endswith(" release") and sizes.append(node.path(paths.PROGRAM).stat().st_size)
    )
    roll_back(node)
    assert [size > 100_000 for size in sizes] == [True]
    assert not node.path(paths.PROGRAM).exists()


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_holder_keeps_no_run_out(node, damage, monkeypatch):
    # A pytest whose parent is init would count as a run whose connection has ended.
    monkeypatch.setattr(os, "getppid", os.getpid)
    node.write(paths.HOLDER, DAMAGE[damage]('{"version": 1, "pid": 2, "started": "1"}'))
    lock.acquire(str(node.root))
    assert json.loads(node.read(paths.HOLDER))["pid"] == os.getpid()


def test_with_both_ledgers_damaged_nothing_is_guessed(node):
    node.apply()
    node.write(paths.LEDGER, "")
    node.write(paths.LEDGER_COPY, "{")
    with pytest.raises(NodetuneError, match=r"ledger\.json is damaged"):
        roll_back(node)
    assert node.path(paths.PLAN).exists()


def test_a_ledger_of_a_later_release_is_refused_although_its_copy_reads(node):
    node.apply()
    node.write(paths.LEDGER, '{"version": 2}')
    with pytest.raises(NodetuneError, match="format version 2"):
        roll_back(node)


def test_apply_with_a_profile_replaces_a_damaged_plan_but_not_one_of_a_later_release(node):
    node.apply()
    plan = node.read(paths.PLAN)
    node.write(paths.PLAN, plan[:50])
    with pytest.raises(NodetuneError, match="the profile that it held is unknown"):
        HOST_CONFIG.tuning(node.platform())
    with_profile = HostConfig(Profile(), allow_restarts=False, allow_local=False)
    runner.run_steps(with_profile.tuning(node.platform()), node.executor())
    assert node.read(paths.PLAN) == plan
    node.write(paths.PLAN, '{"version": 2}')
    with pytest.raises(NodetuneError, match="format version 2"):
        with_profile.tuning(node.platform())


def test_a_broken_runtime_configuration_stops_no_other_knob_at_boot(node):
    node.apply()
    node.write(CONTAINERD_CONFIG, "[[[")
    node.write("/proc/irq/24/smp_affinity_list", "0-7\n")
    desired = DesiredState(node.platform().plan)
    steps = schedule(node.platform(), desired, Consent.LOCAL, lambda knob: knob.at_boot)
    with pytest.raises(NodetuneError, match="not valid TOML"):
        runner.run_steps(steps, node.executor())
    assert node.read("/proc/irq/24/smp_affinity_list").strip() != "0-7"


@pytest.mark.parametrize(
    ("path", "garbage"), [(CONTAINERD_CONFIG, "[[["), ("/var/lib/kubelet/config.yaml", "a: [")]
)
def test_a_partial_rollback_undoes_the_rest_and_keeps_the_program(node, path, garbage):
    before = node.persistent_files()
    node.apply()
    node.checkpoint("static", "0-7")
    whole = node.read(path)
    node.write(path, garbage)
    with pytest.raises(NodetuneError, match="not valid"):
        roll_back(node)
    assert not node.path(paths.PLAN).exists()
    assert node.read("/sys/devices/virtual/workqueue/cpumask").strip() == "ff"
    assert node.path(paths.PROGRAM).exists()
    node.write(path, whole)
    roll_back(node)
    assert node.persistent_files() == before


def test_a_rollback_in_which_a_command_fails_keeps_the_program(node):
    node.apply()
    node.failing = "restart irqbalance"
    steps = HOST_CONFIG.rollback(node.platform())
    assert steps[-1].knob is toolkit.KNOB
    with pytest.raises(NodetuneError, match="irqbalance"):
        runner.run_steps(steps, node.executor())
    assert node.path(paths.PROGRAM).exists()


def with_flags_in_a_file(root):
    """As on AKS, where our keys replace the kubelet's own flags."""
    node = StandInNode(root)
    node.path("/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf").unlink()
    node.write(
        "/usr/lib/systemd/system/kubelet.service",
        f"[Service]\nEnvironmentFile={FLAGS}\nExecStart=/usr/bin/kubelet $KUBELET_FLAGS\n",
    )
    node.write(FLAGS, "KUBELET_FLAGS=--topology-manager-policy=none   --v=7\nRETRIES=7\n")
    return node


def test_a_profile_change_whose_write_fails_loses_no_original(tmp_path, monkeypatch):
    node = with_flags_in_a_file(tmp_path)
    before = node.persistent_files()
    node.apply(**NUMA)
    replacing = files.replacing

    def with_a_full_disk(path, *mode):
        if path.endswith(FLAGS):
            raise OSError(28, "No space left on device")
        return replacing(path, *mode)

    with monkeypatch.context() as patched:
        patched.setattr(files, "replacing", with_a_full_disk)
        with pytest.raises(NodetuneError, match="No space"):
            node.apply()
    node.rollback()
    assert node.persistent_files() == before


def kubelet_changes(node, desired):
    [step] = schedule(node.platform(), desired, only=lambda knob: knob.name == "kubelet")
    assert (step.error, step.later) == (None, [])
    return step.now


@pytest.mark.parametrize("edit", ["", "# the operator was here\n"])
@pytest.mark.parametrize(("first", "second"), [(NUMA, {}), ({}, NUMA)])
def test_a_profile_change_killed_at_any_write_loses_no_original(tmp_path, first, second, edit):
    whole = with_flags_in_a_file(tmp_path / "whole")
    original = whole.read(FLAGS)
    whole.apply(**first)
    change = kubelet_changes(whole, whole.desired(**second))
    killed = killed_at_each_write(whole, lambda: whole.execute(change), tmp_path)
    assert len(killed) > 8
    for node in killed:
        node.write(FLAGS, node.read(FLAGS) + edit)
        node.execute(kubelet_changes(node, DesiredState(None)))
        if edit:
            flags = node.platform().kubelet.flags
            assert flags == {"topology-manager-policy": "none", "v": "7"}, node.root
            assert node.read(FLAGS).endswith(edit)
        else:
            assert node.read(FLAGS) == original, node.root


def test_garbage_in_every_file_that_is_wholly_ours_does_not_block_rollback(node):
    before = node.persistent_files()
    node.apply()
    node.checkpoint("static", "0-7")
    for path, entry in node.platform().ledger.entries.items():
        if entry.kind == "file" and not entry.keys:
            node.write(path, "a: [\0")
    roll_back(node)
    assert node.persistent_files() == before
