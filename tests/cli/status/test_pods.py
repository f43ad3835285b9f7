"""What `status` prints of the pods, for a few hosts and for many."""

import json

import pytest

from tests.stand_ins.fleet import StandInFleet
from tests.stand_ins.observations import pod_row


@pytest.fixture
def status(nodetune, node, tmp_path):
    (tmp_path / "fleet").mkdir()
    with StandInFleet(tmp_path / "fleet") as fleet:
        pods = [pod_row("trainer", "critical"), pod_row("web"), pod_row("cache")]
        fleet.add_node("busy", node, pods)

        def run(hosts, *options):
            users = {f"gpu-{number}": "busy" for number in range(hosts)}
            done = nodetune("status", fleet.inventory(tmp_path / "hosts.py", users), *options)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        yield run


def test_a_few_hosts_each_get_a_table_of_their_pods(status):
    printed = status(5)
    assert "Pods: 10 normal, 5 critical (protected)" in printed
    assert (printed.count("jobs/trainer"), "--limit HOST" in printed) == (5, False)


def test_more_hosts_get_only_counts_and_their_json_keeps_every_pod(status):
    printed = status(6)
    assert "Pods: 12 normal, 6 critical (protected)" in printed
    assert ("jobs/trainer" in printed, "--limit HOST" in printed) == (False, True)
    hosts = json.loads(status(6, "--json"))["hosts"].values()
    assert [len(host["pods"]) for host in hosts] == [3] * 6
