"""`status` exits 0 only when it has judged everything."""

import pytest

from nodetune.fleet.status import HostStatus
from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.apply.local import status
from nodetune.node.tiers import observation
from tests.stand_ins.node import StandInNode


def test_a_running_pod_that_the_runtime_does_not_list_fails_the_host(tmp_path):
    node = StandInNode(tmp_path)
    unlisted, without_threads = node.run_pod(), node.run_pod()
    node.write(f"{node.pod_cgroup(unlisted)}/cgroup.threads", "77\n")
    found = HostStatus.of(node.platform(), observation.observe_window(0, str(tmp_path))).as_json()
    assert found["state"] == "failed"
    assert ("judge 1 of" in found["error"], unlisted in found["error"]) == (True, True)
    assert without_threads not in found["error"]


def test_the_nodes_own_status_fails_on_a_plan_that_it_cannot_read(tmp_path, monkeypatch):
    (tmp_path / "plan.json").write_text('{"version')
    monkeypatch.setattr(paths, "PLAN", str(tmp_path / "plan.json"))
    observed = observation.observe_window(0, str(tmp_path))
    monkeypatch.setattr(observation, "observe_window", lambda: observed)
    with pytest.raises(NodetuneError, match=r"plan\.json cannot be read"):
        status.print_status()
