"""Passwords and host keys with the real sshd, sudo and su."""

import os

import pytest

from tests.lab.remote_command import run_on
from tests.lab.saved_states import STOCK

PASSWORD = "s3cret $x 'y'"
SEEN = "id -un; cat; echo; cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ; ls /tmp"


@pytest.fixture(scope="module")
def lab(boot):
    node = boot(STOCK)
    node.run("chpasswd", f"lab:{PASSWORD}\nroot:{PASSWORD}\n")
    return node


@pytest.fixture
def inventory(lab, tmp_path):
    def write(**data):
        (tmp_path / "hosts.py").write_text(f"lab = [('a', {lab.connection() | data!r})]")
        return tmp_path / "hosts.py"

    return write


def sudo_rule(lab, tag):
    lab.run(f"echo 'lab ALL=(ALL) {tag}: ALL' > /etc/sudoers.d/zz")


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
    succeeded, stdout, stderr = run_on(inventory(**data), SEEN)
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
    assert fingerprint in run_on(
        tmp_path / "hosts.py", "true", env={**os.environ, "HOME": tmp_path}
    )
