import itertools
import re
from dataclasses import replace

import pytest

from nodetune.model import tiers
from nodetune.model.pod import Pod, cgroup_of_parent, uid_of_cgroup
from nodetune.model.profile import Tiers
from nodetune.node.tiers.policy.protection import PodState, rate

RULES = Tiers(
    batch_namespaces=("jobs",), critical_namespaces=("serving",), may_claim_critical=("ml-*",)
)


@pytest.mark.parametrize(
    ("namespace", "label", "traits", "tier"),
    [
        ("ml-a", "", {}, "normal"),
        ("ml-a", "", {"gpus": ["GPU-a"]}, "critical"),
        ("ml-a", "Critical", {}, "critical"),
        ("ml-a", "batch", {"gpus": ["GPU-a"]}, "batch"),
        ("ml-a", "system", {}, "normal"),
        ("guest", "critical", {"gpus": ["GPU-a"]}, "normal"),
        ("serving", "", {}, "critical"),
        ("jobs", "", {"gpus": ["GPU-a"]}, "batch"),
        ("jobs", "normal", {}, "batch"),
        ("jobs", "", {"static": True}, "normal"),
        ("jobs", "batch", {"static": True}, "batch"),
        ("kube-system", "batch", {}, "system"),
        ("gpu-operator", "", {"gpus": ["GPU-a"]}, "system"),
    ],
)
def test_tiers_come_from_labels_namespaces_and_gpus(namespace, label, traits, tier):
    pod = Pod("u", namespace, "p", "kubepods/podu", {RULES.label: label}, **traits)
    assert tiers.tier_of(pod, RULES) == tier


def placed(qos, tier, weight=157, **traits):
    return PodState(
        Pod(f"{qos}-{tier}", "n", tier, f"kubepods/{qos.lower()}/p", {}), tier, weight, **traits
    )


@pytest.mark.parametrize(
    ("ours", "theirs"), list(itertools.product(["Guaranteed", "Burstable", "BestEffort"], repeat=2))
)
def test_every_pairing_with_a_batch_pod_is_rated(ours, theirs):
    subject = placed(ours, "critical")
    rating = rate(subject, [subject, placed(theirs, "batch", 20)], tiers.RAISE, 2)
    assert rating.protection == ("unprotected" if ours == "BestEffort" else "protected")


@pytest.mark.parametrize(
    ("subject", "other", "fix"),
    [
        (placed("Burstable", "critical", throttled=True), placed("Burstable", "batch"), "limit"),
        (
            placed("Burstable", "critical"),
            placed("Guaranteed", "normal"),
            "make this pod Guaranteed",
        ),
        (
            placed("Burstable", "critical"),
            placed("Guaranteed", "batch", exclusive=True),
            "Burstable",
        ),
        (placed("Burstable", "critical", weight=4), placed("BestEffort", "batch"), "CPU request"),
    ],
)
def test_partial_protection_comes_with_its_fix(subject, other, fix):
    rating = rate(subject, [subject, other], tiers.RAISE, 2)
    assert (rating.protection, fix in rating.fix) == ("partial", True)


@pytest.mark.parametrize(
    ("mode", "subject", "neighbour", "count", "protection"),
    [
        ("lower", ("Burstable", 20), ("Burstable", "batch", 4), 4, "protected"),
        ("lower", ("Burstable", 20), ("Burstable", "batch", 4), 16, "partial"),
        ("raise", ("Burstable", 20), ("Burstable", "normal", 4), 1, "partial"),
        ("raise", ("Guaranteed", 20), ("Burstable", "normal", 4), 1, "partial"),
        ("lower", ("Burstable", 4), ("Burstable", "batch", 4), 16, "partial"),
        ("lower-no-idle", ("Burstable", 20), ("Burstable", "batch", 4), 16, "partial"),
        ("lower", ("Burstable", 20), ("Burstable", "normal", 4), 16, "partial"),
        ("lower", ("Guaranteed", 63), ("Burstable", "batch", 4), 4, "partial"),
        ("lower", ("Guaranteed", 63), ("Guaranteed", "normal", 4), 4, "partial"),
        ("lower", ("Guaranteed", 63), ("Guaranteed", "batch", 4), 4, "protected"),
    ],
)
def test_a_pod_is_rated_by_what_its_siblings_keep(mode, subject, neighbour, count, protection):
    critical, other = placed(subject[0], "critical", subject[1]), placed(*neighbour)
    others = [other._replace(pod=replace(other.pod, uid=str(n))) for n in range(count)]
    rating = rate(critical, [critical, *others], mode, 2)
    assert (rating.protection, bool(rating.fix)) == (protection, protection == "partial")


def test_a_rating_allows_for_a_weight_that_is_split_over_every_cpu():
    critical, batch = placed("Burstable", "critical", 4), placed("Burstable", "batch", 4)
    rating = rate(critical, [critical, batch], tiers.LOWER, 8)
    assert (rating.protection, "up to 38%" in rating.reason) == ("partial", True)


@pytest.mark.parametrize(("qos", "measured_percent"), [("Guaranteed", 31.4), ("BestEffort", 42.7)])
def test_a_rating_allows_for_what_other_classes_took_on_the_lab_node(qos, measured_percent):
    critical, batch = placed("Burstable", "critical", 20), placed(qos, "batch", 20)
    others = [batch._replace(pod=replace(batch.pod, uid=str(n))) for n in range(2)]
    rating = rate(critical, [critical, *others], tiers.LOWER, 8)
    assert rating.protection == "partial"
    assert int(re.search(r"up to (\d+)%", rating.reason)[1]) >= measured_percent


def test_the_rating_says_where_a_request_wins():
    critical, normal = placed("Guaranteed", "critical"), placed("Burstable", "normal")
    assert "requests come first" in rate(critical, [critical, normal], tiers.RAISE, 8).reason


def test_both_cgroup_drivers_name_the_same_pod():
    uid = "0a1b2c3d-0000-1111-2222-333344445555"
    in_systemd = cgroup_of_parent(f"kubepods-burstable-pod{uid.replace('-', '_')}.slice")
    assert in_systemd.startswith("kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod")
    assert uid_of_cgroup(in_systemd) == uid_of_cgroup(f"kubepods/burstable/pod{uid}") == uid
    assert uid_of_cgroup("kubepods.slice/kubepods-burstable.slice") is None
