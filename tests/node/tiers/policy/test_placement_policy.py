import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodetune.model.cpuset import CpuSet
from nodetune.node.tiers.policy.placement import Candidate, Pool, placements

NODE_0, NODE_1, NODE_2 = map(CpuSet.parse, ("0-7", "8-15", "16-23"))
EVERY, RESERVED = CpuSet.parse("0-23"), CpuSet.parse("0,8,16")
POOL = Pool(EVERY, RESERVED, can_shrink=True)


def gpu(request=1, near=NODE_1, **traits):
    return Candidate("critical", request, near=near, **traits)


def kept_on(pool=POOL, **pods):
    return {key: found.cpus and str(found.cpus) for key, found in placements(pods, pool).items()}


def test_a_gpu_pod_is_kept_near_and_batch_pods_away_and_others_are_left_alone():
    others = {"normal": Candidate("normal", 1, near=NODE_0), "no_gpu": Candidate("critical", 1)}
    found = kept_on(trainer=gpu(), batch=Candidate("batch", 1), **others)
    assert found == {"trainer": "8-15", "batch": "0-7,16-23"}


def test_gpus_on_several_nodes_give_their_union():
    assert kept_on(trainer=gpu(near=NODE_0 | NODE_2)) == {"trainer": "0-7,16-23"}


@pytest.mark.parametrize(
    ("pod", "reason"),
    [
        (gpu(near=CpuSet()), "not known"),
        (gpu(7.5), "it requests more than the 7"),
        (gpu(limit=8), "its limit is over the 7"),
        (gpu(exclusive=True), "CPUs to itself"),
        (gpu(near=EVERY), "every shared CPU is near"),
    ],
)
def test_a_pod_that_cannot_be_kept_near_is_not_narrowed(pod, reason):
    found = placements({"pod": pod}, POOL)["pod"]
    assert found.cpus is None
    assert reason in found.reason


def test_pods_that_do_not_fit_together_are_not_all_narrowed():
    assert kept_on(a=gpu(4), b=gpu(4)) == {"a": "8-15", "b": None}


def test_batch_pods_keep_every_cpu_when_there_is_no_room_elsewhere():
    pods = {"a": gpu(near=NODE_0), "b": gpu(near=NODE_1)}
    assert kept_on(**pods, batch=Candidate("batch", 7))["batch"] == "16-23"
    assert kept_on(**pods, batch=Candidate("batch", 8))["batch"] is None
    assert kept_on(**pods, c=gpu(near=NODE_2), batch=Candidate("batch", 0.1))["batch"] is None


def test_a_pod_is_widened_once_guaranteed_pods_leave_it_too_little():
    assert kept_on(POOL._replace(cpus=EVERY - CpuSet.parse("10-13")), a=gpu(3)) == {
        "a": "8-9,14-15"
    }
    assert kept_on(POOL._replace(cpus=EVERY - CpuSet.parse("10-15")), a=gpu(3)) == {"a": None}


@pytest.mark.parametrize("pool", [None, Pool(EVERY, CpuSet(), can_shrink=True)])
def test_no_pod_is_narrowed_in_an_unknown_pool_or_one_that_can_run_dry(pool):
    assert kept_on(pool, a=gpu(), b=Candidate("batch", 1)) == {"a": None, "b": None}


CPUS = st.sets(st.integers(0, 23)).map(CpuSet.of)
CANDIDATES = st.builds(
    Candidate,
    tier=st.sampled_from(["critical", "normal", "batch"]),
    request=st.floats(0, 12),
    limit=st.none() | st.floats(0.1, 20),
    near=st.none() | st.sets(st.sampled_from([NODE_0, NODE_1, NODE_2])).map(CpuSet.union),
    exclusive=st.booleans(),
)


@given(st.dictionaries(st.text("abc", max_size=3), CANDIDATES, max_size=8), CPUS, CPUS)
def test_a_narrowed_pod_has_enough_shared_cpus_and_one_that_no_pod_can_take(pods, taken, reserved):
    pool = Pool(EVERY - (taken - reserved), reserved, can_shrink=True)
    found = placements(pods, pool)
    assert found == placements(dict(reversed(pods.items())), pool)
    for key, (cpus, _) in found.items():
        if cpus is not None:
            assert not pods[key].exclusive
            assert cpus <= pool.cpus
            assert cpus & reserved
            assert len(cpus - reserved) >= max(pods[key].request, pods[key].limit or 0)
