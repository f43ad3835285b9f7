"""One pytest process serves every host, and what goes wrong with one host stays with it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest

from nodetune.checking import runner
from nodetune.files.resources import shipped
from nodetune.model.errors import NodetuneError
from nodetune.node.probes.audit import audit
from nodetune.node.snapshots import live
from tests.verify.stand_in_host import StandInHost


def server():
    return runner._suite(
        shipped("verify"), runner._HOSTS, "--assert=plain", "--nodetune-quick"
    ).process


def forks():
    pid = server().pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(child) for child in children if Path(f"/proc/{child}/cmdline").read_text()]


def test_hosts_share_one_server_and_leave_no_descriptor_open(host):
    host.verify()
    pid = server().pid
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        assert host.failures() == {}
    assert (server().pid, len(os.listdir("/proc/self/fd"))) == (pid, before)
    assert len(os.listdir(f"/proc/{pid}/fd")) < 8


def test_a_host_that_hangs_holds_up_no_other(host):
    asked, released = Event(), Event()

    def frozen(reads):
        asked.set()
        released.wait(60)
        raise NodetuneError("gave up")

    slow = StandInHost(host.node)
    slow.answers[live.snapshot] = frozen
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(slow.failures)
        assert asked.wait(60)
        assert (host.failures(), pending.done()) == ({}, False)
        released.set()
    assert pending.result() == {"node_can_be_examined": "gave up"}


def test_a_host_that_has_not_answered_yet_holds_no_fork(host):
    def snapshot(reads):
        raise NodetuneError(f"{runner._forks._value} forks are free")

    host.answers[live.snapshot] = snapshot
    assert host.failures() == {"node_can_be_examined": f"{runner.MOST_FORKS} forks are free"}


def test_a_fork_that_dies_fails_only_its_host(host):
    def kill_the_fork(**arguments):
        for pid in forks():
            os.kill(pid, signal.SIGKILL)

    host.answers[audit] = kill_the_fork
    with pytest.raises(NodetuneError, match="did not finish"):
        host.verify()
    del host.answers[audit]
    assert host.failures() == {}


def test_a_server_that_has_died_is_replaced(host):
    dead = server()
    dead.kill()
    dead.wait()
    assert host.failures() == {}


def test_an_answer_of_the_wrong_shape_passes_nothing(host):
    host.answers[live.snapshot] = ["Welcome!"]
    checks = host.verify()["checks"]
    assert (checks[0]["status"], "`snapshot` is malformed" in checks[0]["detail"]) == ("fail", True)
    assert "pass" not in {check["status"] for check in checks}


def test_a_long_error_is_cut(host):
    host.answers[live.snapshot] = NodetuneError("noise\n" * 100_000)
    assert len(host.failures()["node_can_be_examined"]) <= 2000


def test_a_suite_that_cannot_start_says_why(host):
    with pytest.raises(NodetuneError, match="unrecognized arguments: --unheard-of"):
        host.verify("--unheard-of")


def test_pythonoptimize_does_not_remove_the_assertions(host, monkeypatch):
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")
    host.audit["kubelet_error"] = "refused"
    assert list(host.failures("-k", "is_healthy")) == ["kubelet_is_healthy"]
