"""`verify` reaches a node as the inventory says, and runs a site's own checks."""

import pytest

from nodetune.lab.access import HOST
from tests.lab.saved_states import TUNED

CHECKS = """
def test_host_services_avoid_isolated_cpus(host, tuned_node):
    cpus = host.check_output("systemctl show -P AllowedCPUs system.slice")
    assert cpus and tuned_node.plan.isolated.isdisjoint(cpus)
    assert host.service("kubelet").is_running
    assert host.run("exit 42").rc == 42

def test_disk_is_healthy(host):
    assert not host.file("/run/bad-disk").exists
"""


@pytest.fixture(scope="module")
def tuned(boot):
    return boot(TUNED)


@pytest.fixture
def with_inventory(tuned):
    """Rewrites the node's entry in the inventory, for the length of a test."""
    original = tuned.inventory.read_text()
    data = tuned.connection()
    yield lambda **changed: tuned.inventory.write_text(f"lab = [({HOST!r}, {data | changed!r})]")
    tuned.inventory.write_text(original)


def test_a_quick_run_costs_at_most_3_commands(tuned):
    before = tuned.commands_run()
    tuned.nodetune("verify", "--quick")
    assert 0 < tuned.commands_run() - before <= 3


def test_a_sudo_password_works_and_a_missing_one_is_named(tuned, with_inventory):
    tuned.run("echo lab:secret | chpasswd; echo 'lab ALL=(ALL) PASSWD: ALL' > /etc/sudoers.d/zz")
    try:
        with_inventory(_sudo_password="secret")
        tuned.nodetune("verify", "--quick")
        with_inventory(_sudo_password="wrong")
        assert "password" in tuned.failed_checks("--quick")["node_can_be_examined"]
    finally:
        tuned.run("rm /etc/sudoers.d/zz")


def test_a_jump_host_works_and_host_keys_are_checked(tuned, with_inventory, tmp_path):
    known = (tuned.folder / "known_hosts").read_text()
    config = tuned.ssh_config.read_text() + f"Host localhost\n  ProxyJump {HOST}\n"
    (tmp_path / "config").write_text(config)
    (tmp_path / "known").write_text(f"{known}localhost {known.split(maxsplit=1)[1]}")
    inside = {
        "ssh_hostname": "localhost",
        "ssh_port": 22,
        "ssh_config_file": str(tmp_path / "config"),
    }
    with_inventory(**inside, ssh_known_hosts_file=str(tmp_path / "known"))
    tuned.nodetune("verify", "--quick")
    (tmp_path / "none").touch()
    with_inventory(ssh_known_hosts_file=str(tmp_path / "none"))
    assert "host key" in tuned.failed_checks("--quick")["node_can_be_examined"].lower()


def test_a_site_check_passes_verify_and_a_failing_one_fails_the_rollout(tuned, tmp_path):
    (tmp_path / "test_site.py").write_text(CHECKS)
    *_, first, second = tuned.nodetune("verify", "--quick", "--checks", tmp_path)["checks"]
    assert (first["status"], second["status"], second["id"]) == ("pass", "pass", "disk_is_healthy")

    tuned.run("touch /run/bad-disk; sysctl vm.stat_interval=1")
    result = tuned.nodetune("apply", "--yes", "--checks", tmp_path, expect=1)
    assert (result["state"], "disk_is_healthy" in result["error"]) == ("failed", True)
    tuned.run("rm /run/bad-disk")
    tuned.nodetune("apply", "--yes", "--checks", tmp_path)
