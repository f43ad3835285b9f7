"""The checks of tiers, as `nodetune verify` runs them on a stand-in node."""

import pytest

from nodetune.model import paths
from nodetune.node.snapshots import live
from nodetune.node.tiers.observation import observe_window
from tests.stand_ins import observations
from tests.verify.stand_in_host import StandInHost
from verify import test_throttling as throttling
from verify.conftest import LEAST_CRITICAL_PERCENT

CHECK = "pods_have_their_tier_settings"


def pod(tier, kubelet_weight, weight, idle=False, **changed):
    row = {"name": f"a/{tier}", "tier": tier, "qos": "Burstable", "resizing": False}
    row |= {"stopping": False, "starved_threads": 0}
    return {**row, "kubelet_weight": kubelet_weight, "live": [weight, idle], **changed}


def reading(*pods, mode="raise", changed=False, unidentified=()):
    return observations.observed(
        tier_mode=mode,
        tier_settings={f"kubepods/pod{n}": row for n, row in enumerate(pods)},
        pods_changed=changed,
        unidentified_pods=list(unidentified),
    )


def verdict(host, first):
    host.audit |= first
    return host.failures("-k", CHECK).get(CHECK)


@pytest.mark.parametrize(
    ("observed", "fault"),
    [
        (reading(pod("critical", 39, 40)), "cpu.weight 40, not cpu.idle 0 and cpu.weight 10000"),
        (reading(pod("critical", 78, 10000), pod("system", 39, 5001)), "cpu.weight 5001, not"),
        (reading(pod("batch", 39, 39)), "a/batch has cpu.idle 0 and cpu.weight 39, not cpu.idle 1"),
        (reading(pod("normal", 39, 1, idle=True)), "a/normal has cpu.idle 1"),
        (reading(pod("critical", 39, 10000), mode="lower"), "not cpu.idle 0 and cpu.weight 39"),
        (reading(pod("critical", 39, 39), pod("normal", 39, 40), mode="lower"), "6 to 39"),
        (reading(pod("critical", 20, 2702), pod("normal", 74, 74)), "a/normal has"),
        (reading(pod("batch", 39, 1, idle=True, stopping=True)), "a/batch has cpu.idle 1"),
        (reading(pod("batch", 39, 1, idle=True), mode="lower-no-idle"), "has cpu.idle 1, not"),
        (reading(pod("critical", None, None, live=None)), "cannot read cpu.weight in"),
        (reading(unidentified=["kubepods/pod9"]), "knows the pod in kubepods/pod9"),
    ],
)
def test_a_wrong_or_missing_setting_fails(host, observed, fault):
    assert fault in verdict(host, observed)
    assert observe_window not in host.calls


@pytest.mark.parametrize(
    "observed",
    [
        reading(pod("critical", 39, 10000), pod("normal", 9, 900), pod("batch", 9, 1, True)),
        reading(pod("critical", 39, 39), pod("normal", 39, 39), mode="lower"),
        reading(pod("batch", 39, 39, stopping=True)),
        reading(pod("batch", 39, 1, resizing=True)),
    ],
)
def test_right_settings_pass(host, observed):
    assert verdict(host, observed) is None


def test_settings_are_read_again_while_pods_come_and_go(host):
    stale = reading(pod("critical", 39, 5000), changed=True)
    answers = [stale, reading(pod("critical", 39, 10000))]
    host.answers[observe_window] = lambda **_: answers.pop(0)
    assert (verdict(host, stale), answers) == (None, [])
    host.answers[observe_window] = stale
    assert "cpu.weight 5000" in verdict(host, stale)


def test_an_agent_that_raises_weights_under_a_new_kubelet_fails(host):
    snapshot = host._snapshot([])
    snapshot["facts"]["kubelet_version"] = "Kubernetes v1.36.0"
    host.answers[live.snapshot] = snapshot
    assert "has cpu.idle 0 and cpu.weight 10000" in verdict(
        host, reading(pod("critical", 9, 10000))
    )


def test_a_damaged_record_of_the_first_attach_fails_by_name(host):
    host.node.write(paths.FIRST_ATTACH, '{"attached')
    failed = host.failures()["agent_attached_before_the_kubelet_started"]
    assert f"{paths.FIRST_ATTACH} is damaged" in failed


@pytest.mark.parametrize(
    ("mode", "enough", "too_little"),
    [("raise", 99, 80), ("lower", 93, 80), ("lower-no-idle", 80, 33)],
)
def test_the_probes_critical_pod_is_held_to_what_its_mode_can_give(mode, enough, too_little):
    def judge(percent):
        pods = {
            role: {"runnable": 1, "pod": {"usage_usec": used}}
            for role, used in (("critical", percent), ("batch", 100 - percent))
        }
        least = LEAST_CRITICAL_PERCENT[mode]
        throttling.test_critical_pod_wins_the_cpu_from_batch(least, pods, print)

    judge(enough)
    with pytest.raises(AssertionError, match=f"it got {too_little}%"):
        judge(too_little)


@pytest.mark.parametrize(
    ("has", "knows_pool", "fault"),
    [
        ("4-7", True, None),
        (None, True, "a/trainer has every shared CPU, and should have CPUs 4-7: near its GPUs"),
        ("0-3", True, "a/trainer has CPUs 0-3, and should have CPUs 4-7"),
        ("4-7", False, "cannot read the shared pool"),
    ],
)
def test_a_pod_that_is_not_where_the_policy_wants_it_fails(node, has, knows_pool, fault):
    host = StandInHost.tuned(node, tiers={"placement": "gpu-local"})
    trainer = observations.pod_row("trainer", namespace="a", placement=has, wanted_placement="4-7")
    trainer["placement_reason"] = "near its GPUs"
    host.audit |= {"pods": [trainer], "knows_shared_pool": knows_pool, "pods_changed": False}
    found = host.failures("-k", "their_placement").get("pods_have_their_placement")
    assert fault in found if fault else found is None
