"""A tier hands out only spare CPU."""

import random

import pytest

from nodetune.model.tiers import LOWER, LOWER_NO_IDLE, RAISE, Setting, TieredPod
from nodetune.node.tiers.policy.feedback import next_kept
from nodetune.node.tiers.policy.weights import least_kept, settings
from tests.stand_ins import scheduler
from tests.stand_ins.kubelet import weight_for

MODES = pytest.mark.parametrize("mode", [RAISE, LOWER, LOWER_NO_IDLE])


def each_second(pods, mode, cpus, shares_of, seconds=20):
    """Yields the CPUs that each pod gets, while the policy follows their use as the agent does."""
    tiered = {key: TieredPod(tier, qos, weight_for(m)) for key, (tier, qos, m) in pods.items()}
    for _ in range(seconds):
        got = shares_of({key: s.in_force for key, s in settings(tiered, mode, cpus).items()})
        yield got
        used = {key: got[key] for key in least_kept(tiered, mode, cpus)}
        kept = next_kept(tiered, used, mode, cpus)
        tiered = {key: pod._replace(kept=kept.get(key, 1.0)) for key, pod in tiered.items()}


def all_busy(pods, mode, cpus):
    return list(each_second(pods, mode, cpus, lambda w: scheduler.shares(cpus, pods, w)))


def mix(seeded, cpus):
    """Returns pods that fit the node together, with a critical one among them."""
    pods, room = {}, 1000 * cpus
    for number in range(seeded.randint(2, 12)):
        tier = seeded.choice(["critical", "system", "normal", "batch"]) if number else "critical"
        qos = seeded.choice(["Guaranteed", "Burstable", "Burstable", "BestEffort"])
        millicpus = 0 if qos == "BestEffort" else round(100 * (room / 200) ** seeded.random())
        if room >= 200:
            pods[f"{tier}-{number}"] = (tier, qos, millicpus)
            room -= millicpus
    return pods


@MODES
def test_every_pod_but_a_batch_one_keeps_its_request_in_any_mix(mode):
    seeded = random.Random(0)
    for _ in range(200):
        cpus = seeded.choice([2, 8, 64, 224])
        pods = mix(seeded, cpus)
        stock = scheduler.shares(cpus, pods, {key: weight_for(p[2]) for key, p in pods.items()})
        for got in all_busy(pods, mode, cpus):
            for key, (tier, _, millicpus) in pods.items():
                if tier != "batch":
                    assert got[key] >= 0.9 * min(millicpus / 1000, stock[key]), (key, cpus, pods)


@MODES
@pytest.mark.parametrize("kernel", ["6.12", "7.3"])
def test_a_normal_pod_keeps_its_request_with_any_number_of_threads(mode, kernel):
    seeded = random.Random(0)
    for _ in range(200):
        cpus = seeded.choice([8, 64])
        threads = seeded.choice([1, 2, seeded.randint(1, cpus), cpus])
        critical, normal = seeded.randint(100, 500 * cpus), seeded.randint(100, 125 * cpus)
        pods = {"c": ("critical", "Burstable", critical), "n": ("normal", "Burstable", normal)}

        def shares_of(weights, node=(kernel, cpus, threads)):
            return {"n": scheduler.beside_full_cpus(*node, weights["n"], weights["c"])}

        stock = shares_of({"c": weight_for(critical), "n": weight_for(normal)})["n"]
        for got in each_second(pods, mode, cpus, shares_of):
            assert got["n"] >= 0.97 * min(normal / 1000, stock), (cpus, threads, pods)


@MODES
@pytest.mark.parametrize("millicpus", [2000, 40_000])
def test_a_critical_pod_gets_what_normal_pods_did_not_request(mode, millicpus):
    pods = {"c": ("critical", "Burstable", millicpus), "n": ("normal", "Burstable", 8000)}
    assert 54.5 <= all_busy(pods, mode, 64)[-1]["c"] <= 56


@MODES
def test_critical_and_system_pods_share_the_spare_cpus_by_their_requests(mode):
    pods = {
        "critical": ("critical", "Burstable", 6000),
        "system": ("system", "Burstable", 2000),
        "normal": ("normal", "Burstable", 8000),
        "batch": ("batch", "Burstable", 30_000),
    }
    due = {"critical": 42, "system": 14, "normal": 8, "batch": 0}
    assert all_busy(pods, mode, 64)[-1] == pytest.approx(due, abs=1)


def test_a_guaranteed_pod_is_raised_only_by_what_batch_pods_requested():
    pods = {"c": TieredPod("critical", "Guaranteed", 50), "b": TieredPod("batch", "Burstable", 90)}
    assert settings(pods, RAISE, 8)["c"] == Setting(10000)
    pods["n"] = TieredPod("normal", "Burstable", 30)
    assert settings(pods, RAISE, 8)["c"] == Setting(200)


@MODES
@pytest.mark.parametrize("critical_qos", ["Guaranteed", "Burstable"])
@pytest.mark.parametrize("batch_qos", ["Guaranteed", "Burstable", "BestEffort"])
def test_a_stopping_batch_pod_gets_its_stock_share(mode, critical_qos, batch_qos):
    request = 0 if batch_qos == "BestEffort" else 500
    pods = {"c": ("critical", critical_qos, 8000), "b": ("batch", batch_qos, request)}
    tiered = {key: TieredPod(tier, qos, weight_for(m)) for key, (tier, qos, m) in pods.items()}
    stock = scheduler.shares(8, pods, {key: pod.weight for key, pod in tiered.items()})
    tiered["b"] = tiered["b"]._replace(stopping=True)
    weights = {key: s.in_force for key, s in settings(tiered, mode, 8).items()}
    assert scheduler.shares(8, pods, weights)["b"] >= 0.99 * stock["b"]
