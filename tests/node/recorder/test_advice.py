"""Advice names only steps that would change something."""

from dataclasses import replace

import pytest

from nodetune.model.cpuset import CpuSet
from nodetune.model.plan import Plan
from nodetune.model.profile import Profile
from nodetune.node.recorder.answer import answer
from nodetune.node.recorder.attribution import causes
from nodetune.node.recorder.attribution.causes import Culprit
from nodetune.node.recorder.attribution.episodes import Episode

RIVAL = Culprit("neighbour", "jobs/rival", "normal")
BACKUP = Culprit("host-process", "tar (backup.service)")
WORKER = Culprit("host-process", "kworker/u8:1", "kernel-thread")
NIC = Culprit("interrupts", "IRQ 40 (mlx5_comp7@pci:0000:18:00.0)")
WHOLE = {"qos": "Guaranteed", "has_whole_cpus": True}
STRICT = {"policy_options": ["strict-cpu-reservation"]}


def plan_with(**tables):
    return Plan(Profile.from_stored(tables), "shape", CpuSet.parse("0"), CpuSet.parse("1-7"), ())


def advice_for(culprit, plan=plan_with(), **pod):  # noqa: B008
    episode = Episode("jobs/a", "critical", culprit.cause, 0, 1, 1, 0, {culprit: 1})
    return answer([replace(episode, **pod)], [], (0, 1), [], plan)["episodes"][0]["advice"]


@pytest.mark.parametrize("cause", causes.CAUSES)
def test_each_advice_names_a_profile_key_or_a_part_of_the_pod(cause):
    keys = ("`cpus.", "`tiers.", "`power.", "`resources.", "`nodeSelector`")
    assert any(key in advice_for(Culprit(cause, "x"), None) for key in keys)


@pytest.mark.parametrize("culprit", [BACKUP, WORKER, NIC, RIVAL])
def test_a_partition_is_advised_only_where_there_is_none(culprit):
    assert "cpus.partition" not in advice_for(culprit)
    assert "`cpus.partition = true`" in advice_for(culprit, plan_with(cpus={"partition": False}))
    assert "`cpus.partition = true`" in advice_for(culprit, None)


@pytest.mark.parametrize(
    ("culprit", "table", "key", "matching"),
    [
        (BACKUP, "host", "unconfined_units", "backup.service"),
        (BACKUP._replace(name="backup.service"), "host", "unconfined_units", "backup.service"),
        (NIC, "irqs", "leave_alone", "mlx5*"),
    ],
)
def test_an_exemption_is_named_only_if_it_covers_the_culprit(culprit, table, key, matching):
    assert key not in advice_for(culprit, plan_with(**{table: {key: ["other.service"]}}))
    said = advice_for(culprit, plan_with(**{table: {key: [matching]}}))
    assert f"`{matching}` out of `{table}.{key}`" in said


def test_a_key_that_is_set_is_not_advised():
    assert "strict-cpu-reservation" in advice_for(BACKUP)
    assert "strict-cpu-reservation" not in advice_for(BACKUP, plan_with(kubelet=STRICT))
    nobody = Culprit("unknown", "")
    assert "max_wake_latency_us" in advice_for(nobody)
    assert "wake" not in advice_for(nobody, plan_with(power={"max_wake_latency_us": 0}))


@pytest.mark.parametrize("culprit", [BACKUP, WORKER, NIC, RIVAL._replace(detail="batch")])
def test_with_no_step_left_it_says_so(culprit):
    said = advice_for(culprit, **WHOLE)
    assert "No setting is left" in said
    assert said.count("`") == 2  # only the command that checks them


def test_advice_about_a_neighbour_follows_both_pods_tiers():
    plan = plan_with(tiers={"label": "site/tier"})
    assert "jobs/rival `site/tier=batch`" in advice_for(RIVAL, plan)
    assert "`tiers.enabled = true`" in advice_for(RIVAL, None)
    assert "tiers.enabled" not in advice_for(RIVAL, plan)
    assert "`site/tier=critical`" in advice_for(RIVAL, plan, tier="normal")
    for tier in ("critical", "system", "batch"):
        assert "=batch`" not in advice_for(RIVAL._replace(detail=tier), plan)


def test_a_label_that_the_profile_would_ignore_is_not_advised():
    said = advice_for(RIVAL, plan_with(tiers={"may_claim_critical": ["ml"]}), tier="normal")
    assert ("=critical`" in said, "`tiers.critical_namespaces`" in said) == (False, True)


@pytest.mark.parametrize("cause", ["own-threads", "io", "neighbour"])
def test_a_pod_with_no_limit_is_not_told_to_raise_one(cause):
    assert "resources.limits" not in advice_for(Culprit(cause, "x"), qos="BestEffort")
