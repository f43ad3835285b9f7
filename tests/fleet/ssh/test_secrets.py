"""Host keys and passwords, with stand-in hosts behind real SSH on loopback."""

import json
import os
import subprocess

import pytest

from tests.stand_ins.fleet import StandInFleet
from tests.stand_ins.node import StandInNode


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with StandInFleet(folder) as fleet:
        fleet.add_node("n", StandInNode(folder / "root"))
        yield fleet


@pytest.fixture
def status(fleet, nodetune, tmp_path):
    """Returns the host's error, and what the server was sent."""
    (tmp_path / ".ssh").mkdir()

    def run(config="", known_hosts="", **data):
        (record := fleet.folder / "record").write_text("")
        (tmp_path / ".ssh/config").write_text(config)
        (tmp_path / ".ssh/known_hosts").write_text(known_hosts)
        host = {"ssh_hostname": "127.0.0.1", "ssh_port": fleet.ports[""], "ssh_user": "n+recorded"}
        host |= {"ssh_key": str(fleet.folder / "key"), **data}
        (tmp_path / "hosts.py").write_text(f"gpus = [('a', {host!r})]")
        environment = {**os.environ, "HOME": str(tmp_path)}
        done = nodetune("status", "hosts.py", "--json", cwd=tmp_path, env=environment)
        sent = [json.loads(line) for line in record.read_text().splitlines()]
        return json.loads(done.stdout)["hosts"]["a"]["error"], sent

    return run


@pytest.fixture(scope="module")
def known(fleet):
    return (fleet.folder / "known_hosts").read_text()


@pytest.fixture(scope="module")
def fingerprint(fleet):
    command = ["ssh-keygen", "-lf", fleet.folder / "known_hosts"]
    return subprocess.check_output(command, text=True).split()[1]


@pytest.mark.parametrize(
    ("config", "data"),
    [
        ("", {}),
        ("StrictHostKeyChecking yes", {}),
        ("StrictHostKeyChecking no", {"ssh_strict_host_key_checking": "yes"}),
    ],
    ids=["by default", "by the configuration", "by the inventory"],
)
def test_an_unknown_host_key_is_refused_with_its_fingerprint(status, fingerprint, config, data):
    error, sent = status(config, **data)
    assert sent == []
    assert f"is unknown: ssh-ed25519 {fingerprint}" in error


@pytest.mark.parametrize(
    ("config", "data"),
    [
        ("StrictHostKeyChecking accept-new", {}),
        ("StrictHostKeyChecking yes", {"ssh_strict_host_key_checking": "accept-new"}),
    ],
    ids=["by the configuration", "by the inventory"],
)
def test_a_new_host_key_is_accepted_on_request(status, known, tmp_path, config, data):
    assert status(config, **data)[0] is None
    assert (tmp_path / ".ssh/known_hosts").read_text() == known


def test_a_jump_hosts_unknown_key_is_refused_too(fleet, status, fingerprint):
    config = (
        f"Host jump\n HostName 127.0.0.1\n Port {fleet.ports['']}\n User n+recorded\n"
        f" IdentityFile {fleet.folder}/key\nHost 127.0.0.1\n ProxyJump jump\n"
    )
    error, sent = status(config, ssh_strict_host_key_checking="accept-new")
    assert (sent, fingerprint in error) == ([], True)


def test_a_key_is_known_after_a_line_with_a_marker_unless_it_is_revoked(fleet, status, known):
    authority = f"@cert-authority *.example.com {fleet.public_key}\n"
    assert status("StrictHostKeyChecking yes", authority + known)[0] is None
    error, sent = status("StrictHostKeyChecking yes", f"{known}@revoked * {fleet.public_key}\n")
    assert (sent, "is unknown" in error) == ([], True)


def test_the_sudo_password_is_sent_only_on_standard_input(status, known):
    error, sent = status(known_hosts=known, _sudo=True, _sudo_password="hunter2")
    commands = [event for event in sent if "command" in event]
    assert not any("hunter2" in event["command"] for event in commands)
    assert {event["command"][:11] for event in commands} == {"sudo -H -S "}
    assert {event["stdin"].partition("\n")[0] for event in commands} == {"hunter2"}
    assert error is None
