"""Waiting for a node, with its answers acted out."""

from types import SimpleNamespace

import pytest

from nodetune.fleet import remote
from nodetune.model.errors import NodetuneError, Unreachable

OLD_BOOT, DROPPED = "old-id\nrunning", Unreachable("dropped")


def rebooting(monkeypatch, answers, poll_s=100):
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + poll_s)
    monkeypatch.setattr(remote, "time", clock)
    stand_in = remote.Remote(SimpleNamespace(name="a", connector=None, connector_data={}))

    def run(command):
        answer = answers.pop(0)
        if answer is DROPPED:
            raise answer
        return True, answer, ""

    stand_in.run = run
    return stand_in


def test_a_slow_node_that_drops_ssh_once_is_recognised(monkeypatch):
    answers = [OLD_BOOT, DROPPED, DROPPED, "new-id\nstarting", DROPPED, "new-id\ndegraded"]
    rebooting(monkeypatch, answers).await_boot("old-id", 900, print)
    assert answers == []


def test_what_a_shell_prints_as_it_exits_is_ignored(monkeypatch):
    answers = ["new-id\nrunning\n\x1b]0;ops@gpu-1\x07"]
    rebooting(monkeypatch, answers).await_boot("old-id", 900, print)
    assert answers == []


def test_the_reboot_wait_ends_at_the_given_timeout(monkeypatch):
    node = rebooting(monkeypatch, [OLD_BOOT, DROPPED, "new-id\nrunning"])
    with pytest.raises(NodetuneError, match="has not come back 200 s"):
        node.await_boot("old-id", 200, print)


def test_each_stage_of_a_reboot_is_shown_and_a_long_one_is_repeated(monkeypatch):
    answers, said = [OLD_BOOT, *[DROPPED] * 4, "new-id\nstarting", "new-id\nrunning"], []
    rebooting(monkeypatch, answers, poll_s=10).await_boot("old-id", 900, said.append)
    assert said == [
        "waiting for it to shut down (10 s of 900 s)",
        "waiting for it to answer (20 s of 900 s)",
        "waiting for it to answer (50 s of 900 s)",
        "waiting for its services to start (60 s of 900 s)",
        "back after 70 s",
    ]
