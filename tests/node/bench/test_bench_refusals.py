"""The benchmark loads no node that has work, and no CPU that a pod holds."""

import json
import os

import pytest

from nodetune.model.errors import NodetuneError
from nodetune.node.bench.arena import Arena
from tests.stand_ins.node import CHECKPOINT, StandInNode


@pytest.fixture
def node(tmp_path):
    node = StandInNode(tmp_path)
    node.checkpoint("none")
    node.write("/sys/fs/cgroup/cpuset.cpus.effective", "0-7\n")
    return node


def arena_on(node):
    return Arena(root=str(node.root))


@pytest.mark.parametrize(
    ("start", "named"), [("run_pod", "the pod"), ("run_slurm_job", "the Slurm job 4711")]
)
def test_it_refuses_a_node_with_work_and_stops_when_work_comes(node, start, named):
    running = arena_on(node)
    running.start_round(1, 2)
    getattr(node, start)()
    with pytest.raises(NodetuneError, match=f"the benchmark would disturb {named}"):
        arena_on(node)
    with pytest.raises(NodetuneError, match=f"the benchmark would disturb {named}"):
        running.start_round(2, 2)


def test_it_keeps_off_a_static_pods_cpus_under_another_kubelet_root(node):
    node.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--root-dir=/data/kubelet\n")
    entries = {node.run_pod(static=True): {"main": "6-7"}}
    state = {"policyName": "static", "defaultCpuSet": "0-5", "entries": entries}
    node.write("/data/kubelet/cpu_manager_state", json.dumps(state))
    assert arena_on(node).cpus == [4, 5]


@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_text('{"policyName')])
def test_it_refuses_where_a_running_kubelets_checkpoint_cannot_be_read(node, damage):
    damage(node.path(CHECKPOINT))
    with pytest.raises(NodetuneError, match=f"cannot read {CHECKPOINT}"):
        arena_on(node)
