"""Why `@kubernetes` cannot get in, from a real API server. The tests speak for the kubelets."""

import json
import os
import threading

import pytest

from nodetune.fleet.connectors.node_pod import IMAGE
from tests.lab.control_plane import ControlPlane, eventually

PODS = "/api/v1/namespaces/kube-system/pods"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        plane.start(controllers=False, apiserver="--allow-privileged")
        for name, ready, system in (
            ("ready", "True", "Debian GNU/Linux 13"),
            ("down", "Unknown", "Debian GNU/Linux 13"),
            ("bare", "True", "Bottlerocket OS 1.40.0"),
        ):
            condition = {"type": "Ready", "status": ready, "message": "Kubelet stopped posting"}
            status = {"conditions": [condition], "nodeInfo": {"osImage": system}}
            labels = {"example.com/pool": "good" if name == "ready" else "bad"}
            node = {"metadata": {"name": name, "labels": labels}, "status": status}
            plane.call("POST", "/api/v1/nodes", node)
        yield plane


@pytest.fixture
def errors(nodetune, plane):
    def run(target, **variables):
        environment = {**os.environ, "KUBECONFIG": str(plane.kubeconfig), **variables}
        done = nodetune(
            "status", f"@kubernetes/{target}", "--json", "--timeout=20", env=environment
        )
        assert done.returncode in (1, 2), done.stderr
        assert plane.call("GET", "/api/v1/pods")["items"] == []
        hosts = json.loads(done.stdout)["hosts"] if done.stdout else {}
        return {name: host["error"] for name, host in hosts.items()} or done.stderr

    return run


def report(plane, status):
    """Gives the next pod this status."""

    def patch():
        [pod] = eventually(lambda: plane.call("GET", PODS)["items"], 60)
        plane.call("PATCH", f"{PODS}/{pod['metadata']['name']}/status", {"status": status})

    threading.Thread(target=patch).start()


def container(phase, **state):
    return {"phase": phase, "containerStatuses": [{"name": "connector", "state": state}]}


def test_a_label_finds_each_node_and_each_has_its_own_reason(errors):
    found = errors("example.com/pool=bad")
    assert "not Ready (Kubelet stopped posting)" in found.pop("@kubernetes/down")
    assert "Bottlerocket OS 1.40.0 has no /usr/bin/python3" in found.pop("@kubernetes/bare")
    assert found == {}


def test_a_name_or_a_label_that_matches_nothing_is_named(errors):
    assert "has no Node nowhere" in errors("nowhere")["@kubernetes/nowhere"]
    assert "no Linux node with pool=none" in errors("pool=none")


def test_pod_security_admission_is_named_with_the_way_out(errors, plane):
    labels = {"pod-security.kubernetes.io/enforce": "baseline"}
    plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})
    [error] = errors("ready", NODETUNE_KUBERNETES_NAMESPACE="strict").values()
    assert "kubectl label namespace strict pod-security.kubernetes.io/enforce=privileged" in error


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (
            container("Pending", waiting={"reason": "ErrImagePull", "message": "not found"}),
            f"cannot pull {IMAGE}: not found",
        ),
        (container("Failed", terminated={"exitCode": 39}), "there is no /usr/bin/python3"),
        (
            container("Failed", terminated={"exitCode": 128, "message": "sh: not found"}),
            "must have sh, sleep and chroot",
        ),
        (
            {"phase": "Failed", "message": "Node didn't have enough resource: pods"},
            "resource: pods",
        ),
        ({"phase": "Pending"}, "the kubelet has not taken it"),
    ],
    ids=["image", "python", "shell", "full node", "silent kubelet"],
)
def test_a_pod_that_does_not_run_is_explained_and_removed(errors, plane, status, said):
    report(plane, status)
    assert said in errors("ready")["@kubernetes/ready"]


def test_missing_rights_print_roles_that_are_enough(errors, plane, tmp_path):
    plane.call("POST", "/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": "me"}})
    (tmp_path / "config").write_text(plane.kubeconfig_for(plane.token_of("default", "me")))
    [error] = errors("ready", KUBECONFIG=str(tmp_path / "config")).values()
    assert 'cannot get resource "nodes"' in error
    plane.create(error.partition("\n")[2])
    for kind, inside in (("Role", "namespaces/kube-system/"), ("ClusterRole", "")):
        binding = {
            "metadata": {"name": "me"},
            "roleRef": {"kind": kind, "name": "nodetune-connector"},
            "subjects": [{"kind": "ServiceAccount", "name": "me", "namespace": "default"}],
        }
        path = f"/apis/rbac.authorization.k8s.io/v1/{inside}{kind.lower()}bindings"
        plane.call("POST", path, binding)
    report(plane, container("Running", running={}))
    [error] = errors("example.com/pool=good", KUBECONFIG=str(tmp_path / "config")).values()
    # The API server has let the stream through, and finds no kubelet behind it.
    assert "no preferred addresses" in error
