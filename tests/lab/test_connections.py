"""Passwords and host keys with the real sshd, sudo and su, and the connector's real pod."""

import json
import os
import subprocess
import sys

import pytest

from tests.lab.control_plane import ControlPlane

PASSWORD = "s3cret $x 'y'"
# Runs a command on the inventory's host, with `input` on its standard input.
RUN = """
import json, sys
from nodetune.fleet import pyinfra_inventory, parallel
remotes = pyinfra_inventory.load(sys.argv[1])
[found] = parallel.each(remotes, lambda r: r.run(sys.argv[2], "input")).values()
print(json.dumps(found, default=str))
"""
SEEN = "id -un; cat; echo; cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ; ls /tmp"
NODE = "@kubernetes/localhost"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        options = "--allow-privileged --kubelet-preferred-address-types=Hostname"
        plane.start(controllers=False, apiserver=options)
        yield plane


@pytest.fixture(scope="module")
def lab(boot, plane):
    node = boot(sockets=1, forwards=plane.direct_forwards())
    node.run("chpasswd", f"lab:{PASSWORD}\nroot:{PASSWORD}\n")
    return node


@pytest.fixture(scope="module")
def joined(lab, plane):
    plane.join_directly(lab, "--node-labels=gpu=true,pool=canary")
    other = {"name": "other", "labels": {"gpu": "true", "pool": "main"}}
    plane.call("POST", "/api/v1/nodes", {"metadata": other})
    image = "localhost/busybox:lab"
    return {**os.environ, "KUBECONFIG": str(plane.kubeconfig), "NODETUNE_KUBERNETES_IMAGE": image}


@pytest.fixture
def inventory(lab, tmp_path):
    def write(**data):
        (tmp_path / "hosts.py").write_text(f"lab = [('a', {lab.connection() | data!r})]")
        return tmp_path / "hosts.py"

    return write


def run(hosts, command, **options):
    printed = subprocess.check_output([sys.executable, "-c", RUN, hosts, command], **options)
    return json.loads(printed)


def sudo_rule(lab, tag):
    lab.run(f"echo 'lab ALL=(ALL) {tag}: ALL' > /etc/sudoers.d/zz")


def pods(plane):
    return [pod["metadata"] for pod in plane.call("GET", "/api/v1/pods")["items"]]


@pytest.mark.parametrize(
    ("tag", "data"),
    [
        ("PASSWD", {"_sudo_password": PASSWORD}),
        ("NOPASSWD", {"_sudo_password": PASSWORD}),
        ("PASSWD", {"_sudo_password": PASSWORD, "_use_sudo_login": True}),
        ("PASSWD", {"_sudo": False, "_su_user": "root", "_su_password": PASSWORD}),
    ],
    ids=["sudo", "sudo that does not ask", "sudo -i", "su"],
)
def test_no_process_or_log_shows_the_password(lab, inventory, tag, data):
    sudo_rule(lab, tag)
    succeeded, stdout, stderr = run(inventory(**data), SEEN)
    assert (succeeded, stdout.split("\n")[:2]) == (True, ["root", "input"]), stderr
    assert "/proc/[0-9]*/cmdline" in stdout
    assert "s3cret" not in stdout + stderr + lab.run("journalctl -b")
    assert "askpass" not in stdout


def test_the_commands_and_the_operations_use_the_password(lab, inventory, nodetune):
    sudo_rule(lab, "PASSWD")
    hosts = inventory(_sudo_password=PASSWORD)
    assert '"state": "untuned"' in nodetune("status", hosts, "--json").stdout
    done = lab.tool("pyinfra", "--dry", hosts, "deploys/tune.py")
    assert "will change" in done.stderr, done.stderr
    assert "askpass" not in lab.run("ls /tmp")
    wrong = nodetune("status", inventory(_sudo_password="wrong"), "--json")
    assert "sudo refused the password" in wrong.stdout


def test_an_unknown_host_key_is_refused_with_its_fingerprint(lab, tmp_path):
    fingerprint = lab.run("ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub").split()[1]
    data = lab.connection() | {"ssh_known_hosts_file": str(tmp_path / "none")}
    del data["ssh_strict_host_key_checking"]
    (tmp_path / "hosts.py").write_text(f"lab = [('a', {data!r})]")
    assert fingerprint in run(tmp_path / "hosts.py", "true", env={**os.environ, "HOME": tmp_path})


def test_two_labels_reach_one_node_which_knows_the_pod_as_the_runs_own(joined, plane):
    own = "cat /run/nodetune-session-*/pod-uid; ls /var/lib/kubelet/pods"
    _, stdout, stderr = run("@kubernetes/gpu=true,pool=canary", own, env=joined)
    uid, *on_the_node = stdout.split()
    assert (on_the_node, pods(plane)) == ([uid], []), stderr


def test_a_pod_that_cannot_be_removed_fails_its_host(joined, plane, nodetune, tmp_path):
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
    done = nodetune("status", NODE, "--json", env={**joined, "KUBECONFIG": tmp_path / "config"})
    [pod] = pods(plane)
    assert (
        f"kube-system/{pod['name']} may remain" in json.loads(done.stdout)["hosts"][NODE]["error"]
    )
    assert done.returncode == 1
