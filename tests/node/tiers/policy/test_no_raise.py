"""The policy for kubelets that report a pod's weight as its CPU request."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodetune.model import tiers
from nodetune.model.tiers import LOWER, LOWER_NO_IDLE, RAISE, Setting, TieredPod
from nodetune.node.kubelet.cpu_weights import lowering_mode
from nodetune.node.tiers.policy.weights import settings
from tests.stand_ins.kubelet import scheduled_millicpus, weight_for

REQUESTS = st.lists(
    st.tuples(
        st.sampled_from(["critical", "system", "normal", "batch"]),
        st.sampled_from(["Guaranteed", "Burstable"]),
        st.integers(1, 200_000),
        st.floats(0, 1),
        st.booleans(),
        st.integers(0, 5000),
    )
)


def pods_of(requests):
    return {
        str(n): TieredPod(tier, qos, weight_for(millicpus), *demand)
        for n, (tier, qos, millicpus, *demand) in enumerate(requests)
    }


def test_a_raised_pod_is_scheduled_as_256_cpus():
    [raised] = settings(pods_of([("critical", "Burstable", 500)]), RAISE, 8).values()
    assert scheduled_millicpus(500, *raised) == 256_000


def test_an_idle_pod_is_scheduled_as_more_than_any_node_has_before_linux_6_12():
    assert scheduled_millicpus(500, *tiers.batch_setting(LOWER), kernel=(6, 8)) > 10**12


@pytest.mark.parametrize("kernel", [(5, 15), (6, 8), (6, 12), (7, 0)])
@given(requests=REQUESTS)
def test_the_scheduler_counts_what_it_would_without_tiers(kernel, requests):
    pods = pods_of(requests)
    wanted = settings(pods, lowering_mode("{}.{}.0-1-generic".format(*kernel)), 256)
    for key, setting in wanted.items():
        request, weight = requests[int(key)][2], pods[key].weight
        assert 1 <= setting.weight <= weight
        assert scheduled_millicpus(request, *setting, kernel) <= scheduled_millicpus(
            request, weight
        )


@pytest.mark.parametrize("mode", [LOWER, LOWER_NO_IDLE])
@given(requests=REQUESTS)
def test_system_and_critical_pods_keep_the_kubelets_weight(mode, requests):
    pods = pods_of(requests)
    for key, setting in settings(pods, mode, 256).items():
        assert pods[key].tier in ("normal", "batch") or setting == Setting(pods[key].weight)


@pytest.mark.parametrize(
    ("tier", "qos", "weight"),
    [("system", "Burstable", 400), ("critical", "Guaranteed", 400), ("critical", "Burstable", 96)],
)
def test_a_normal_pod_is_lowered_only_beside_a_critical_sibling(tier, qos, weight):
    pods = {"normal": TieredPod("normal", "Burstable", 400, 0), "other": TieredPod(tier, qos, 500)}
    assert settings(pods, LOWER, 64)["normal"] == Setting(weight)


def test_an_unknown_kernel_gets_no_idle_pod():
    assert lowering_mode("") == LOWER_NO_IDLE
