"""A bad host costs only its own result. The hosts are stand-ins behind real SSH on loopback."""

import json
import resource
import signal
import subprocess
import sys
import time

import pytest

from nodetune.node.snapshots import live
from tests.stand_ins.fleet import StandInFleet
from tests.stand_ins.node import StandInNode

NO_ANSWER = "no answer within 3 s while "
FAULTS = {
    "frozen-connect": NO_ANSWER + "connecting",
    "frozen-banner": NO_ANSWER + "connecting",
    "trickle-banner": NO_ANSWER + "connecting",
    "frozen-auth": NO_ANSWER + "connecting",
    "frozen-channel": NO_ANSWER,
    "frozen-exec": NO_ANSWER,
    "frozen-stdin": NO_ANSWER,
    "frozen-output": NO_ANSWER + "running a command",
    "frozen-exit": NO_ANSWER,
    "trickle": NO_ANSWER + "running a command",
    "flood-stderr": NO_ANSWER + "running a command",
    "cut-off": "the connection was lost",
    "truncated": "",
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    node = StandInNode(folder / "root")
    with StandInFleet(folder) as fleet:
        fleet.add_node("n", node)
        fleet.add_node("odd", node, results={live.snapshot: ["not", "a", "snapshot"]})
        fleet.add_node("user-as-root", node)
        node.facts["root"] = False
        fleet.add_node("user", node)
        yield fleet


@pytest.fixture
def status(fleet, nodetune, tmp_path):
    def run(users, *options, files=1024, **data):
        inventory = fleet.inventory(tmp_path / "hosts.py", users, **data)
        done = nodetune(
            *("status", inventory, "--json", *options),
            cwd=tmp_path,
            timeout=100,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (files, files)),
        )
        assert "Traceback" not in done.stderr, done.stderr
        return json.loads(done.stdout)["hosts"]

    return run


def call(fleet, tmp_path, user, script):
    """Runs a script with `remote` at hand, and returns what it prints."""
    inventory = fleet.inventory(tmp_path / "hosts.py", {"a": user})
    start = (
        "from nodetune.fleet import pyinfra_inventory, parallel\n"
        f"[remote] = pyinfra_inventory.load({str(inventory)!r}, timeout_s=1)\n"
        "def attempt(work): print(parallel.each([remote], work, keep_open=True)['a'])\n"
    )
    return subprocess.check_output([sys.executable, "-c", start + script], text=True, timeout=60)


def test_a_host_that_freezes_at_any_stage_fails_alone_and_says_why(status):
    hosts = status({"good": "n", **{fault: f"n+{fault}" for fault in FAULTS}}, "--timeout", 3)
    assert hosts.pop("good")["state"] == "untuned"
    assert {host["state"] for host in hosts.values()} == {"failed"}
    assert {f: h["error"] for f, h in hosts.items() if FAULTS[f] not in h["error"]} == {}


def test_a_flood_of_output_is_cut_short(status):
    hosts = status({"good": "n", "loud": "n+flood"})
    assert hosts["good"]["state"] == "untuned"
    assert "it printed over 16 MiB" in hosts["loud"]["error"]


def test_a_malformed_answer_is_one_hosts_failure(status):
    hosts = status({"odd": "odd", "good": "n"})
    assert hosts["good"]["state"] == "untuned"
    assert hosts["odd"]["error"].startswith("its answer to `snapshot` is malformed")


@pytest.mark.parametrize("sudo", [{}, {"_sudo": True, "_sudo_password": "secret"}])
def test_login_noise_loses_no_answer(status, sudo):
    hosts = status({fault: f"n+{fault}" for fault in ("title", "latin-1")}, **sudo)
    assert [host["error"] for host in hosts.values()] == [None] * 2


def test_a_long_step_may_outlast_the_timeout_while_its_host_answers(fleet, tmp_path):
    long, short = (f"attempt(lambda r: r.run('work', takes_s={s}))\n" for s in (3600, 0))
    answered, timed_out = call(fleet, tmp_path, "n+slow", long + short).splitlines()
    assert (answered, timed_out[:20]) == ("(True, '', '')", "no answer within 1 s")
    assert "no answer within 1 s" in call(fleet, tmp_path, "n+frozen-output", long)


def test_a_host_that_takes_no_input_times_out(fleet, tmp_path):
    script = "attempt(lambda r: r.run('work', 'x' * (4 << 20), takes_s=3600))"
    assert "1 s while starting a command" in call(fleet, tmp_path, "n+frozen-stdin", script)


@pytest.mark.parametrize("way", ["direct", "ProxyJump"])
def test_a_fleet_needs_fewer_open_files_than_it_has_hosts(fleet, status, tmp_path, way):
    config = tmp_path / "ssh_config"
    config.write_text(
        f"Host jump\n HostName 127.0.0.1\n Port {fleet.ports['']}\n User n\n"
        f" IdentityFile {fleet.folder}/key\n UserKnownHostsFile {fleet.folder}/known_hosts\n"
        + "Host 127.0.0.1\n ProxyJump jump\n"
        * (way == "ProxyJump")
    )
    hosts = status({f"h{n}": "n" for n in range(170)}, files=150, ssh_config_file=str(config))
    assert {host["error"] for host in hosts.values()} == {None}


def test_pyinfras_config_file_is_honoured(status, tmp_path):
    assert "needs root" in status({"a": "user+needs-sudo"})["a"]["error"]
    (tmp_path / "config.py").write_text("from pyinfra import config\nconfig.SUDO = True\n")
    assert status({"a": "user+needs-sudo"})["a"]["state"] == "untuned"


def test_a_broken_config_file_is_bad_input(fleet, nodetune, tmp_path):
    (tmp_path / "config.py").write_text("config.SUDO = True\n")
    done = nodetune("status", fleet.inventory(tmp_path / "hosts.py", {"a": "n"}), cwd=tmp_path)
    assert (done.returncode, "config.py: NameError" in done.stderr) == (2, True)


def interrupted(fleet, tmp_path, users, number, *command):
    """Sends the signal once a host has frozen."""
    (mark := fleet.folder / "frozen").unlink(missing_ok=True)
    inventory = fleet.inventory(tmp_path / "hosts.py", users)
    with subprocess.Popen(
        [sys.executable, "-m", "nodetune.cli", *command, inventory],
        stdout=subprocess.PIPE,
        text=True,
    ) as running:
        while not mark.exists() and running.poll() is None:
            time.sleep(0.05)
        running.send_signal(number)
        stdout, _ = running.communicate(timeout=60)
    assert running.returncode == 130
    return stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_apply_reports_what_is_left(fleet, tmp_path, number):
    users = {"canary": "n+frozen-execute", "next": "n"}
    said = interrupted(fleet, tmp_path, users, number, "apply", "--yes", "--json")
    canary, following = json.loads(said)["hosts"].values()
    assert canary["error"] == "interrupted at the step: nodetune-node and its boot units"
    assert (canary["changes"], canary["pending"]) == ([], following["pending"])
    assert (following["state"], following["changes"]) == ("pending", [])
    assert following["notes"] == ["not started, because the run was interrupted"]


def test_an_apply_that_is_interrupted_while_it_reads_changes_nothing(fleet, tmp_path):
    users = {"a": "n", "b": "n+frozen-snapshot"}
    said = interrupted(fleet, tmp_path, users, signal.SIGINT, "apply", "--yes")
    assert "b: interrupted\n" in said
    assert "Done:" not in said
    assert said.endswith("Next: run the same command again to go on.\n")


def test_an_interrupted_status_prints_one_whole_document(fleet, tmp_path):
    users = {"frozen": "n+frozen-snapshot"}
    said = interrupted(fleet, tmp_path, users, signal.SIGTERM, "status", "--json")
    assert json.loads(said)["hosts"]["frozen"]["error"] == "interrupted"
