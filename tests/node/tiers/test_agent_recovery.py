"""The agent goes on enforcing when its files are damaged, /run is full or the runtime hangs."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from nodetune.model import paths
from nodetune.model.errors import InputError
from nodetune.model.example import example_snapshot
from nodetune.model.profile import Profile, Tiers
from nodetune.node import wire
from nodetune.node.platform import Platform
from nodetune.node.tiers import observation
from nodetune.node.tiers.agent import service
from nodetune.node.tiers.observed import Observation
from nodetune.planning.planner import make_plan
from tests.stand_ins.runtime import wait_until

DAMAGE = ["", '{"version": 1, "cgro', "[]", '{"version": 1, "cgroups": {"a": [0, false, []]}}']


def raised_then_killed(runtime):
    runtime.start_agent()
    runtime.accept()
    started = [runtime.run_pod(39, tier="critical"), runtime.run_pod(20, tier="batch")]
    for pod, shares in zip(started, (1024, 512), strict=True):
        runtime.write_sandbox(pod, shares)
        (runtime.cgroup(pod) / "cgroup.threads").write_text(f"{os.getpid()}\n")
    runtime.wait_until_reported(pods=2)
    runtime.kill_agent()
    return started


def test_damaged_originals_are_rebuilt_from_containerds_state_and_reported(make_runtime):
    runtime = make_runtime()
    started = raised_then_killed(runtime)
    runtime.kubelet.write(paths.AGENT_ORIGINALS, DAMAGE[1])
    runtime.start_agent()
    runtime.accept(started)
    assert runtime.setting(runtime.run_pod(78, tier="critical")) == 10000
    runtime.wait_until_reported(pods=3)
    assert runtime.setting(started[0]) == 5000
    assert "originals.json was damaged: 2 pods" in runtime.status()["warnings"][0]


@pytest.mark.parametrize("text", DAMAGE)
def test_status_and_release_read_past_damaged_files(make_runtime, monkeypatch, text):
    monkeypatch.setattr("nodetune.node.pods.listing._labels_of", lambda sandbox: {})
    runtime = make_runtime()
    started = raised_then_killed(runtime)
    for path in (paths.AGENT_ORIGINALS, paths.AGENT_STATUS, paths.PLAN):
        runtime.kubelet.write(path, text)
    observed = observation.Observer(str(runtime.root)).observe(agent_running=True)
    assert len(observed["pods"]) == 2
    assert wire.decode(Observation, json.loads(wire.dumps(observed))) == observed
    for name in ("originals.json", "status.json", "plan.json"):
        assert name in " ".join(observed["warnings"])
    service.release(str(runtime.root))
    assert [runtime.setting(pod) for pod in started] == [39, 20]
    assert not os.path.exists(f"{runtime.root}{paths.AGENT_ORIGINALS}")


def test_a_full_run_costs_only_the_files_until_there_is_room(make_runtime):
    runtime = make_runtime()
    folder = Path(f"{runtime.root}{paths.AGENT_FOLDER}")
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", folder]).returncode:
        pytest.skip("a small tmpfs needs root")
    try:
        (folder / "filler").write_bytes(bytes(64 << 10))
        runtime.start_agent(reconcile_s=0.1)
        runtime.accept()
        pod = runtime.run_pod(39, tier="critical")
        wait_until((folder / os.path.basename(paths.AGENT_ATTACHED)).exists)
        assert (runtime.setting(pod), runtime.status()["pods"]) == (10000, [])
        (folder / "filler").unlink()
        runtime.wait_until_reported(pods=1)
        wait_until(lambda: runtime.status()["warnings"] == [])
        runtime.kill_agent()
        service.release(str(runtime.root))
        assert runtime.setting(pod) == 39
    finally:
        runtime.kill_agent()
        subprocess.run(["umount", folder], check=True)


def test_a_runtime_that_accepts_and_stays_silent_is_tried_again(make_runtime):
    runtime = make_runtime()
    runtime.start_agent(attach_timeout_s=1)
    with runtime.accept_silently() as silent:
        while silent.recv(4096):
            pass
    runtime.accept()
    assert runtime.setting(runtime.run_pod(3, tier="batch")) == "idle"


def test_a_damaged_plan_is_replaced_by_that_of_the_last_start(tmp_path):
    (tmp_path / paths.AGENT_FOLDER[1:]).mkdir(parents=True)
    plan = tmp_path / paths.PLAN[1:]
    plan.parent.mkdir(parents=True)
    plan.write_text("{")
    with pytest.raises(InputError, match=r"plan\.json"):
        service._load_plan(str(tmp_path))
    profile = Profile(tiers=Tiers(may_claim_critical=("ml",)))
    plan.write_text(make_plan(Platform(example_snapshot()).machine, profile).dump())
    loaded, warnings = service._load_plan(str(tmp_path))
    assert (loaded.profile, warnings) == (profile, [])
    plan.write_text("{")
    kept, [warning] = service._load_plan(str(tmp_path))
    assert (kept.profile, "the plan of its last start" in warning) == (profile, True)
