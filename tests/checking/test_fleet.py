"""`nodetune verify --quick` on many hosts, which are stand-ins behind real SSH on loopback."""

import json
import signal
import subprocess
import sys
import time

import pytest

from nodetune.node.probes import audit
from tests.stand_ins.fleet import StandInFleet
from tests.stand_ins.node import StandInNode
from tests.verify.stand_in_host import StandInHost


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    host = StandInHost.tuned(StandInNode(folder / "root"))
    with StandInFleet(folder) as fleet:
        fleet.add_node("n", host.node, results={audit.audit: host.audit_answer()})
        yield fleet


@pytest.fixture
def failures(fleet, nodetune, tmp_path):
    """Runs the command, and returns each host's failed checks."""

    def run(users, *options):
        done = nodetune(
            *("verify", fleet.inventory(tmp_path / "hosts.py", users), "--quick", "--json"),
            *options,
            cwd=tmp_path,
            timeout=200,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return {
            name: {c["id"]: c["detail"] for c in host["checks"] if c["status"] == "fail"}
            for name, host in json.loads(done.stdout)["hosts"].items()
        }

    return run


def test_a_frozen_or_noisy_host_costs_only_its_own_result(failures):
    reasons = {
        "frozen-banner": "no answer within 3 s",
        "frozen-output": "no answer within 3 s",
        "trickle": "no answer within 3 s",
        "cut-off": "the connection was lost",
        "truncated": "",
    }
    users = {fault: f"n+{fault}" for fault in (*reasons, "title", "latin-1")}
    found = failures({"good": "n", **users}, "--timeout", 3)
    assert [found[name] for name in ("good", "title", "latin-1")] == [{}] * 3
    for fault, reason in reasons.items():
        [(check, detail)] = found[fault].items()
        assert (check, reason in detail) == ("node_can_be_examined", True), fault


def test_an_interrupted_run_reports_what_was_done_and_what_is_left(fleet, tmp_path):
    (mark := fleet.folder / "frozen").unlink(missing_ok=True)
    inventory = fleet.inventory(tmp_path / "hosts.py", {"good": "n", "stuck": "n+frozen-audit"})
    page, junit = tmp_path / "verify.html", tmp_path / "verify.xml"
    options = ["--quick", "--html", page, "--junit", junit]
    with subprocess.Popen(
        [sys.executable, "-m", "nodetune.cli", "verify", inventory, *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as running:
        assert any("stuck: reading" in line for line in running.stderr)
        counted = "1 of 2 hosts done; waiting for stuck; 1 reading"
        assert any(counted in line for line in running.stderr)
        while not mark.exists():
            time.sleep(0.05)
        running.send_signal(signal.SIGINT)
        said, _ = running.communicate(timeout=60)
    assert running.returncode == 130
    assert said.splitlines()[-3:] == [
        "Interrupted, with 1 host left to verify:",
        "  stuck",
        "2 hosts: 1 passed, 0 failed, 1 interrupted",
    ]
    assert "1 passed, 0 failed, 1 left to verify" in page.read_text()
    assert junit.read_text().count('<failure message="interrupted"') == 1
    assert junit.read_text().count('name="plan_is_in_force"') == 2
