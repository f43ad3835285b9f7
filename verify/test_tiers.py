"""The agent is enforcing, and was there before the first pod."""

import json

import pytest

from nodetune import tiers
from nodetune.model import paths


def test_agent_is_running(tiered, expect_none):
    assert tiered.audit["agent"] != "not running", f"{paths.AGENT_UNIT} is not running"
    assert not tiered.audit["agent_frozen"], f"{paths.AGENT_UNIT} is frozen"
    expect_none(f"needs: {change}" for change in tiered.drift("agent"))


def test_agent_is_attached_over_nri(tiered, expect_none):
    _skip_without_nri(tiered)
    expect_none(f"needs: {change}" for change in tiered.drift("containerd"))
    assert tiered.audit["agent"] == "attached", f"the agent is {tiered.audit['agent']}"


def test_agent_attached_before_the_kubelet_started(tiered, say):
    _skip_without_nri(tiered)
    if tiered.node.distribution.embeds_runtime:
        pytest.skip("one unit runs the runtime and the kubelet, so ordering is not guaranteed")
    files = tiered.node.snapshot.files
    assert paths.FIRST_ATTACH in files, "the agent has not attached since this boot"
    first = json.loads(files[paths.FIRST_ATTACH])
    if first["kubelet_started_s"] and paths.AGENT_DUE_AT_BOOT not in files:
        pytest.skip("tiers were turned on during this boot; the order holds from the next")
    assert not first["kubelet_started_s"], (
        f"the kubelet started {first['kubelet_started_s']:.0f} s into this boot, "
        f"and the agent first attached at {first['attached_s']:.0f} s"
    )
    say(f"{first['attached_s']:.0f} s into this boot")


def test_scheduler_honours_tiers(tiered):
    state = tiered.node.snapshot.value("/sys/kernel/sched_ext/state")
    assert state != "enabled", "a sched_ext scheduler is attached, and cgroup tiers do nothing"


def test_pods_have_their_tier_settings(tiered, expect_none, say):
    audit, faults = tiered.audit, []
    live = {key: tiers.Setting(*value) for key, value in audit["settings"].items()}
    pods = {pod["cgroup"]: pod for pod in audit["pods"] if pod["cgroup"] in live}
    # Held against the kubelet's weights: a pod that the agent never raised still has its own.
    wanted = tiers.settings(
        {key: pod["tier"] for key, pod in pods.items()}, audit["kubelet_weights"]
    )
    for cgroup, pod in pods.items():
        name, due, has = (
            f"the {pod['tier']} pod {pod['namespace']}/{pod['name']}",
            wanted.get(cgroup),
            live[cgroup],
        )
        if bool(due and due.idle) != has.idle:
            faults.append(f"{name} has cpu.idle {has.idle:d}")
        # A pod that is starting or ending can shift the common factor, but not undo it.
        elif due and not due.idle and has.weight <= audit["kubelet_weights"][cgroup] < due.weight:
            faults.append(f"{name} has cpu.weight {has.weight}, not {due.weight}")
    expect_none(faults)
    say(f"{len(pods)} pods")


def _skip_without_nri(tiered):
    if tiered.node.snapshot.facts.get("nri") == "absent":
        pytest.skip("this containerd has no NRI, so ordering is not guaranteed")
