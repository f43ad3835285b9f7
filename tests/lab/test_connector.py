"""A node of a real cluster, with no SSH, reached through `@kubernetes`. The tests are steps."""

import json
import os
import subprocess

import pytest

from tests.lab.control_plane import ControlPlane, eventually
from tests.lab.node import statuses
from tests.lab.remote_command import run_on
from tests.lab.saved_states import STOCK

HOST = "@kubernetes/localhost"
DEPLOY = """
from io import BytesIO
from pyinfra.operations import files, server
files.put(src=BytesIO(bytes(range(256))), dest="/run/it's here", _sudo=True)
files.get(src="/run/it's here", dest={copy!r})
server.shell(commands="! pgrep sshd")
server.shell(commands="test $(readlink /proc/1/ns/mnt) = $(readlink /proc/self/ns/mnt)")
"""
SITE_CHECK = """
def test_it_is_tuned(host, tuned_node):
    assert host.check_output("cat /sys/devices/system/cpu/nohz_full") == "2-3"
    assert str(tuned_node.plan.isolated) == "2-3"
"""


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        options = "--allow-privileged --kubelet-preferred-address-types=Hostname"
        plane.start(controllers=False, apiserver=options)
        yield plane


@pytest.fixture(scope="module")
def lab(boot, plane):
    node = boot(STOCK, forwards=plane.direct_forwards())
    plane.join_directly(
        node, "--node-labels=example.com/pool=gpu,gpu=true --register-with-taints=a:NoExecute"
    )
    # On a timer, since it ends this connection too.
    timer = "systemd-run --on-active=2 --timer-property=AccuracySec=100ms"
    node.run(f"{timer} systemctl mask --now ssh.service ssh.socket")
    node.log_out()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(plane.kubeconfig))
        patch.setenv("NODETUNE_KUBERNETES_IMAGE", "localhost/busybox:lab")
        yield node


@pytest.fixture
def run(nodetune, lab):
    def run_one(command, *options, expect=0, target=HOST):
        done = nodetune(command, target, "--json", *options)
        print(done.stderr)
        result = json.loads(done.stdout)["hosts"][HOST]
        failed = [check for check in result.get("checks", []) if check["status"] == "fail"]
        assert done.returncode == expect, failed or result
        return result

    return run_one


def pods(plane):
    return [pod["metadata"]["name"] for pod in plane.call("GET", "/api/v1/pods")["items"]]


def test_plan_finds_the_node_by_its_label(run, plane):
    assert run("plan", target="@kubernetes/example.com/pool=gpu")["isolated"] == "2-3"
    assert pods(plane) == []


def test_two_labels_reach_one_node_which_knows_the_pod_as_the_runs_own(lab, plane):
    other = {"name": "other", "labels": {"gpu": "true", "example.com/pool": "main"}}
    plane.call("POST", "/api/v1/nodes", {"metadata": other})
    own = "cat /run/nodetune-session-*/pod-uid; ls /var/lib/kubelet/pods"
    _, stdout, stderr = run_on("@kubernetes/gpu=true,example.com/pool=gpu", own)
    uid, *on_the_node = stdout.split()
    assert (uid in on_the_node, pods(plane)) == (True, []), stderr


def test_plain_pyinfra_copies_files_and_runs_in_the_hosts_namespaces(lab, plane, tmp_path):
    (tmp_path / "deploy.py").write_text(DEPLOY.format(copy=str(tmp_path / "copy")))
    done = lab.tool("pyinfra", "-y", HOST, tmp_path / "deploy.py")
    assert done.returncode == 0, done.stderr
    assert ((tmp_path / "copy").read_bytes(), pods(plane)) == (bytes(range(256)), [])


def test_a_controller_killed_in_a_kubelet_restart_leaves_a_healthy_node(lab, plane, run):
    command = [*lab.program, "apply", HOST, "--yes"]
    assert plane.kubelet_settings()["cpuManagerPolicy"] == "none"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as controller:
        assert any("kubelet CPU manager" in line for line in controller.stderr)
        eventually(lambda: not plane.kubelet_settings(), 60, every_s=0.1)
        controller.kill()
    assert eventually(plane.kubelet_settings)["cpuManagerPolicy"] == "static"
    assert len(pods(plane)) == 1


def test_the_next_run_finishes_with_a_reboot_and_leaves_no_pod(run, plane):
    result = run("apply", "--reboot", "--yes")
    assert (result["changes"][-1], result["pending"], result["cordoned"]) == ("reboot", [], False)
    assert pods(plane) == []


def test_verify_passes(run, plane):
    checks = statuses(run("verify"))
    assert checks["busy_isolated_cpus_take_no_ticks"] == "pass"
    assert checks["guaranteed_pod_has_exclusive_cores"] == "pass"


def test_why_answers_from_the_history(run):
    found = run("why")
    assert (bool(found["covered"]), found["watched"]) == (True, False)


def test_the_pytest_fixtures_work(lab, tmp_path):
    (tmp_path / "test_site.py").write_text(SITE_CHECK)
    done = lab.tool("pytest", tmp_path, f"--hosts={HOST}", "-c", os.devnull, "-pno:cacheprovider")
    assert "1 passed" in done.stdout, done.stdout


def test_arguments_under_which_no_container_starts_are_undone_by_the_node(lab, run):
    profile = lab.profile('kernel.args = ["sysctl.user.max_pid_namespaces=0"]')
    error = run("apply", *profile, "--reboot", "--yes", expect=1)["error"]
    assert "back on the old ones: the runtime starts no container" in error


def test_rollback_leaves_only_the_reboot_pending_and_no_pod(run, plane):
    [pending] = run("rollback", "--yes", expect=3)["pending"]
    assert pending.startswith("reboot")
    eventually(lambda: pods(plane) == [], 30)


def test_a_pod_that_cannot_be_removed_fails_its_host(lab, plane, nodetune, tmp_path):
    plane.call("POST", "/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": "me"}})
    resources = ["nodes", "pods", "pods/exec"]
    rule = {"apiGroups": [""], "resources": resources, "verbs": ["create", "get", "list"]}
    rbac = "/apis/rbac.authorization.k8s.io/v1"
    plane.call("POST", f"{rbac}/clusterroles", {"metadata": {"name": "me"}, "rules": [rule]})
    binding = {
        "metadata": {"name": "me"},
        "roleRef": {"kind": "ClusterRole", "name": "me"},
        "subjects": [{"kind": "ServiceAccount", "name": "me", "namespace": "default"}],
    }
    plane.call("POST", f"{rbac}/clusterrolebindings", binding)
    (tmp_path / "config").write_text(plane.kubeconfig_for(plane.token_of("default", "me")))
    done = nodetune("status", HOST, "--json", env={**os.environ, "KUBECONFIG": tmp_path / "config"})
    [pod] = pods(plane)
    assert f"kube-system/{pod} may remain" in json.loads(done.stdout)["hosts"][HOST]["error"]
    assert done.returncode == 1
