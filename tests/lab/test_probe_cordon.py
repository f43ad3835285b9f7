"""The pod probe's cordon against a real API server and scheduler.

The first tests have a stand-in for the host, and the last a lab node that has joined.
"""

import signal
import subprocess
import sys

import pytest

from nodetune.fleet.rollout.cluster import Cluster
from nodetune.lab.access import HOST
from tests.checking.test_probe_cordon import Probing
from tests.lab.control_plane import ControlPlane, eventually
from tests.lab.node import MANIFESTS, PROBE_IS_GONE
from tests.lab.saved_states import STOCK

NODE, PODS = "/api/v1/nodes/gpu-0", "/api/v1/namespaces/default/pods"
JOINED = "/api/v1/nodes/localhost"
ROOM = {"cpu": "8", "memory": "8Gi", "pods": "110"}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        plane.start(controllers=False)
        plane.serve("kube-scheduler --kubeconfig=kubeconfig --secure-port=0 --leader-elect=false")
        plane.call("POST", "/api/v1/nodes", {"metadata": {"name": "gpu-0"}})
        # No controller is there to remove the taint of a new Node.
        plane.call("PATCH", NODE, {"spec": {"taints": None}})
        yield plane


class RealNode:
    def __init__(self, plane):
        self._plane = plane

    @property
    def cordoned(self):
        return self._plane.call("GET", NODE)["spec"].get("unschedulable", False)


@pytest.fixture
def probing(plane, node, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    status = {"nodeInfo": {"bootID": node.platform().boot_id}, "allocatable": ROOM}
    plane.call("PATCH", f"{NODE}/status", {"status": status})
    yield Probing(node, RealNode(plane))
    plane.call("PATCH", NODE, {"spec": {"unschedulable": None}})


def submit(plane, name, cpus):
    container = {"name": "main", "image": "x", "resources": {"requests": {"cpu": cpus}}}
    plane.call("POST", PODS, {"metadata": {"name": name}, "spec": {"containers": [container]}})


def pod(plane, name):
    return plane.call("GET", f"{PODS}/{name}")


def state(plane, path=NODE):
    """Whether the Node is cordoned, and the annotations of nodetune's that it has."""
    node = plane.call("GET", path)
    ours = [key for key in node["metadata"].get("annotations", {}) if key.startswith("nodetune")]
    return node["spec"].get("unschedulable", False), ours


def test_a_tenant_waits_for_the_probe_and_one_that_is_bound_takes_up_room(plane, probing):
    submit(plane, "early", "2")
    eventually(lambda: pod(plane, "early")["spec"].get("nodeName"))

    def probe(asked):
        submit(plane, "late", "6")
        [refusal] = eventually(lambda: pod(plane, "late")["status"].get("conditions"))
        return asked.call.arguments["bound"], refusal.get("message", "")

    bound, refusal = probing.run(probe)
    assert (bound["pods"], bound["millicpus"]) == (1, 2000)
    assert "were unschedulable" in refusal
    assert (state(plane), probing.left) == ((False, []), [])
    assert eventually(lambda: pod(plane, "late")["spec"].get("nodeName")) == "gpu-0"


def test_someone_elses_cordon_stays(plane, probing):
    plane.call("PATCH", NODE, {"spec": {"unschedulable": True}})
    probing.run()
    assert (probing.calls, state(plane)) == ([("probe", True)], (True, []))


def test_a_rollout_that_begins_meanwhile_takes_the_cordon_over(plane, probing):
    cluster = Cluster(plane.kubeconfig, None)
    probing.run(lambda call: cluster.cordon("gpu-0"))
    assert state(plane)[0]
    cluster.uncordon("gpu-0")
    assert state(plane) == (False, [])


@pytest.fixture(scope="module")
def joined(boot, plane):
    lab = boot(STOCK, forwards=plane.direct_forwards())
    plane.join_directly(lab)
    return lab


@pytest.mark.parametrize("ending", ["finished", "interrupted"])
def test_the_real_probe_has_pods_only_while_the_node_is_cordoned(
    plane, joined, monkeypatch, ending
):
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    options = [f"--hosts=ssh://{HOST}?controlpersist=0", f"--ssh-config={joined.ssh_config}"]
    check = ["verify/test_throttling.py", "-k", "limited_control"]
    with subprocess.Popen([sys.executable, "-m", "pytest", *check, *options]) as suite:
        joined.wait_for(f"ls {MANIFESTS} | grep control")
        assert state(plane, JOINED) == (True, ["nodetune.io/probe"])
        if ending == "interrupted":
            suite.send_signal(signal.SIGINT)
    due = pytest.ExitCode.OK if ending == "finished" else pytest.ExitCode.INTERRUPTED
    assert (suite.returncode, state(plane, JOINED)) == (due, (False, []))
    joined.run(f"! systemctl is-active nodetune-probe && ! ls {MANIFESTS} | grep probe")
    joined.wait_for(PROBE_IS_GONE)
