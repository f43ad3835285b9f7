from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodetune.cluster.fit import NodeShape, mismatches
from nodetune.cluster.objects import GPU, ApiNode, ApiPod, DisruptionBudget, Requirement
from nodetune.cluster.reclaim import victims
from nodetune.cluster.reclaim.idleness import PREFIX, Policy, may_evict, why_not_idle
from nodetune.cluster.usage import PodGpuUsage
from nodetune.model.gpu import Gpu, GpuPod, Sample

NOW = 10_000
POLICY = Policy(idle_s=600, mean=2)


def pod(name, gpus=1, cpus=0, **more):
    requests = {GPU: 1000 * gpus, "cpu": 1000 * cpus}
    return ApiPod("jobs", name, name, requests=requests, **{"scheduled_s": 0, **more})


def node(name, gpus, cpus=64):
    return ApiNode(name, {"name": name}, (), {GPU: 1000 * gpus, "cpu": 1000 * cpus})


def reason(*figures, subject=None, policy=POLICY, end=NOW, step=1):
    """Each of `figures` is a GPU, as a function of a sample's age. Polls overlap."""
    usage, holder = PodGpuUsage(), GpuPod("a", "jobs", "a", "", None, 0)
    for polled in range(end - 900, end + 1, 30):
        gpus = [
            Gpu("", pods=[holder], samples=[
                Sample(at, **{"gpu_busy": 0, "cpu_wait": 0, "cpu_cores": 0.5, **of(NOW - at)})
                for at in range(polled - 60, polled + 1, step)
            ])
            for of in figures
        ]  # fmt: skip
        usage.take("a", gpus, 0, step)
    found = why_not_idle(subject or pod("a", len(figures)), policy, usage.since(NOW - 700), NOW, 35)
    return found and found.partition(":")[0]


def quiet(age):
    return {}


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        (quiet, None),
        (lambda age: {"gpu_busy": 100 * (age > 620)}, None),
        (lambda age: {"gpu_busy": None if age == 99 else 0}, None),
        (lambda age: {"gpu_busy": 3}, "busy"),
        (lambda age: {"gpu_busy": 95 * (age == 590)}, "busy"),
        (lambda age: {"encoder_busy": 60}, "busy"),
        (lambda age: {"decoder_busy": 4}, "busy"),
        (lambda age: {"gpu_busy": None, "decoder_busy": 40}, "busy"),
        (lambda age: {"gpu_peak": 80 * (age == 300)}, "busy"),
        (lambda age: {"cpu_wait": 80 * (age < 20)}, "cpu-starved"),
        (lambda age: {"cpu_busy": 100}, "cpu-bound"),
        (lambda age: {"cpu_wait": None}, "unmeasured"),
        (lambda age: {"gpu_busy": None}, "unmeasured"),
        (lambda age: {"gpu_busy": None if 90 < age < 99 else 0}, "unmeasured"),
        (lambda age: {"gpu_busy": None if age > 500 else 0}, "unmeasured"),
    ],
)
def test_a_pod_is_idle_only_over_a_whole_window_by_peak_and_mean(figures, expected):
    assert reason(figures) == expected


@pytest.mark.parametrize("idle_s", [60, 300, 600])
@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (quiet, None),
        (lambda age: {"pcie_busy": None}, "cpu-bound"),
        (lambda age: {"pcie_busy": 3}, "cpu-bound"),
        (lambda age: {"cpu_cores": 6}, "cpu-bound"),
        (lambda age: {"gpu_peak": 8 * (age == 200)}, "cpu-bound"),
    ],
)
def test_a_server_whose_one_thread_spins_is_idle_and_preprocessing_is_not(idle_s, more, expected):
    def figures(age):
        return {"cpu_busy": 100, "cpu_cores": 1, "pcie_busy": 0, **more(age)}

    assert reason(figures, policy=replace(POLICY, idle_s=idle_s)) == expected


def test_every_one_of_its_gpus_must_be_seen_idle():
    assert reason(quiet, quiet) is None
    assert reason(quiet, lambda age: {"gpu_busy": 50}) == "busy"
    assert reason(quiet, lambda age: {"gpu_busy": None}) == "unmeasured"
    assert reason(quiet, subject=pod("a", 2)) == "unmeasured"


def test_idleness_depends_on_age_fresh_samples_and_the_cpu_annotations():
    assert reason(quiet, subject=pod("a", scheduled_s=NOW - 599)) == "young"
    assert reason(quiet, end=NOW - 60) == "unmeasured"
    assert reason(quiet, step=30) is None
    assert reason(quiet, policy=None) == "its class has not opted in"
    assert reason(quiet, policy=replace(POLICY, cpu_idle_s=60, cpu_mean=40)) == "busy"
    assert reason(quiet, policy=replace(POLICY, cpu_idle_s=60, cpu_mean=60)) is None


def policy_of(**annotations):
    named = {PREFIX + key.replace("_", "-"): value for key, value in annotations.items()}
    return Policy.read({"metadata": {"annotations": named}})


def test_both_annotation_spellings_are_read_and_faults_are_reported():
    older = policy_of(
        resource_type="gpu", resource_idle_seconds="60", resource_idle_usage_threshold="20"
    )
    assert older == policy_of(gpu_idle_seconds="60", gpu_idle_usage_threshold="20.0")
    assert (older.idle_s, older.mean, older.peak) == (60, 20, 20)
    assert policy_of() is None
    assert (
        policy_of(resource_type="cpu", resource_idle_seconds="60", toleration_seconds="1") is None
    )
    for faulty in (
        {"gpu_idle_seconds": "1h"},
        {"gpu_idle_seconds": "nan"},
        {"gpu_idle_second": "60"},
    ):
        assert reason(quiet, policy=policy_of(**faulty)) == "its class is at fault"


def test_eviction_depends_on_priority_workload_and_toleration():
    def evictable(priority, **policy):
        return may_evict(pod("b", priority=priority), pod("a", priority=5), Policy(**policy), NOW)

    assert (evictable(4), evictable(5), evictable(6)) == (False, True, True)
    assert (evictable(6, toleration_s=NOW + 1), evictable(6, toleration_s=-1)) == (False, False)
    assert evictable(6, toleration_s=-1, waiving_priority=6)
    assert not may_evict(pod("b", owner="job/x"), pod("a", owner="job/x"), Policy(), NOW)


def chosen(preemptor, nodes, budgets=()):
    choice = victims.choose(preemptor, nodes, lambda p: p.name.startswith("idle"), budgets)
    return choice and sorted(victim.name for victim in choice.victims)


def test_nothing_is_evicted_where_it_would_not_help():
    full = (node("a", 1), [pod("idle")])
    assert chosen(pod("x"), [full]) == ["idle"]
    assert chosen(pod("x", 2), [full]) is None
    assert chosen(pod("x", terms=((Requirement("name", "In", ("b",)),),)), [full]) is None
    assert chosen(pod("x"), [full, (node("b", 1), [pod("leaving", terminating=True)])]) is None
    assert chosen(pod("x", cpus=8), [(node("a", 2, cpus=8), [pod("idle", cpus=8)])]) is None


def test_a_budget_that_spares_one_pod_does_not_lose_one_in_vain():
    nodes = [(node("a", 2), [pod("idle-1"), pod("idle-2")])]
    assert chosen(pod("x", 2), nodes, [DisruptionBudget("b", "jobs", (), 1)]) is None
    assert chosen(pod("x", 2), nodes, [DisruptionBudget("b", "jobs", (), 2)]) == [
        "idle-1",
        "idle-2",
    ]


@given(
    st.lists(
        st.tuples(st.booleans(), st.integers(1, 4), st.integers(0, 8)), min_size=1, max_size=6
    ),
    st.integers(1, 8),
    st.integers(0, 16),
)
def test_the_fewest_possible_pods_are_evicted(residents, gpus, cpus):
    pods = [
        pod(f"{'idle' if idle else 'busy'}{n}", *sizes)
        for n, (idle, *sizes) in enumerate(residents)
    ]
    host, preemptor = node("a", sum(p.gpus for p in pods), 24), pod("x", gpus, cpus)
    idle = [p.name for p in pods if p.name.startswith("idle")]
    enough = [
        list(gone)
        for size in range(len(idle) + 1)
        for gone in combinations(idle, size)
        if not mismatches(preemptor, NodeShape.of(host, [p for p in pods if p.name not in gone]))
    ]
    smallest = [gone for gone in enough if len(gone) == len(enough[0])]
    assert chosen(preemptor, [(host, pods)]) in (smallest or [None])
