"""Which of a cluster's Nodes `nodetune inventory` lists."""

import json

import pytest

from tests import forks

CONTROL_PLANE = "node-role.kubernetes.io/control-plane"
# In a process of its own, since the command patches it with gevent. The stand-in for the list of
# Nodes answers with those that an API server would find for the selector.
COMMAND = """
import json, sys
from nodetune.fleet import pyinfra_inventory
from nodetune.cli import main
from nodetune.fleet.rollout import cluster

class StandInCluster:
    def __init__(self, kubeconfig, context):
        pass

    def nodes(self, selector):
        status = {"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]}
        return [
            cluster.ClusterNode({"metadata": {"name": name, "labels": labels}, "status": status})
            for name, labels in json.load(sys.stdin).items()
        ]

cluster.Cluster = StandInCluster
main()
"""


def inventory(nodes, *options):
    return forks.python("-c", COMMAND, "inventory", *options, input=json.dumps(nodes))


def listed(done):
    groups = {}
    exec(done.stdout, groups)
    return [name for name, _ in groups["cpu_nodes"]]


def test_the_control_plane_is_left_out_and_named():
    done = inventory(
        {
            "kubeadm": {CONTROL_PLANE: ""},
            "older": {"node-role.kubernetes.io/master": ""},
            "etcd": {"node-role.kubernetes.io/etcd": "true"},
            "worker": {"node-role.kubernetes.io/worker": ""},
        }
    )
    assert listed(done) == ["worker"]
    assert "kubeadm, older, etcd" in done.stderr


def test_a_selector_that_names_the_role_lists_the_control_plane():
    k3s = {CONTROL_PLANE: "true", "node-role.kubernetes.io/etcd": "true", "pool": "a"}
    assert listed(inventory({"k3s": k3s}, "-l", f"pool=a, {CONTROL_PLANE}=true")) == ["k3s"]


@pytest.mark.parametrize("selector", ["pool=a", f"{CONTROL_PLANE}!=true"])
def test_a_selector_that_finds_only_the_control_plane_is_an_error(selector):
    done = inventory({"kubeadm": {CONTROL_PLANE: "", "pool": "a"}}, "-l", selector)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"--selector {CONTROL_PLANE}" in done.stderr
