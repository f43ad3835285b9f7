"""GPUs' speeds, held against one another and a baseline."""

import pytest

from nodetune.fleet.gpus import speeds
from nodetune.node.gpu.selftest.results import GpuMeasurements, GpuResult

H100 = {
    "name": "H100", "top_link_generation": 5, "link_limit_gb_s": 63, "to_gpu_gb_s": 55,
    "compute_gop_s": 1000,
}  # fmt: skip


def gpu(uuid="GPU-a", **figures):
    return GpuResult(GpuMeasurements(uuid, **{**H100, **figures}))


def slow(*nodes, baseline=()):
    speeds.judge(nodes, baseline)
    return [[each.slow for each in node] for node in nodes]


@pytest.mark.parametrize(("speed", "found"), [(750, []), (749, ["compute_gop_s"])])
def test_of_two_gpus_the_slower_is_held_against_three_quarters_of_the_other(speed, found):
    assert slow([gpu(), gpu(compute_gop_s=speed)]) == [[[], found]]


def test_a_node_whose_gpus_are_all_slow_is_found_by_the_fleet():
    odd = [gpu(to_gpu_gb_s=38), gpu(to_gpu_gb_s=38)]
    assert slow([gpu(), gpu()], odd, [gpu(), gpu()])[1] == [["to_gpu_gb_s"]] * 2
    assert odd[0].reasons == [
        "slow copies to the GPU: 38 GB/s is 69% of its model's median in the fleet (55), "
        "and 75% is due"
    ]


def test_a_gpu_is_held_against_its_own_node_where_the_fleet_is_slower():
    others = [[gpu(compute_gop_s=780)] * 4]
    assert slow([gpu(), gpu(compute_gop_s=740)], *others)[0] == [[], ["compute_gop_s"]]


@pytest.mark.parametrize(
    "other",
    [
        {"name": "L4", "compute_gop_s": 300},
        {"top_link_generation": 4, "link_limit_gb_s": 31.5, "to_gpu_gb_s": 25},
        {"cpu_is_near": False, "to_gpu_gb_s": 38},
    ],
)
def test_another_model_or_another_kind_of_host_is_no_peer(other):
    assert slow([gpu()], [gpu()], [gpu(**other)]) == [[[]]] * 3


def test_a_card_with_no_bridge_is_not_held_against_bridged_ones():
    bridged = {"nvlinks_up": 12, "to_fastest_peer_gb_s": 270}
    node = [gpu(**bridged), gpu(**bridged), gpu(nvlinks_up=0, to_fastest_peer_gb_s=22)]
    assert slow(node) == [[[], [], []]]


@pytest.mark.parametrize(("speed", "found"), [(951, []), (949, ["compute_gop_s"])])
@pytest.mark.parametrize("uuid", ["GPU-a", "GPU-new"])
def test_a_baseline_allows_five_percent_from_the_same_gpu_or_else_its_model(uuid, speed, found):
    assert slow([gpu(uuid, compute_gop_s=speed)], baseline=[gpu()]) == [[found]]


def test_a_gpus_own_baseline_counts_before_its_models():
    baseline = [gpu(compute_gop_s=900), gpu("GPU-b"), gpu("GPU-c")]
    assert slow([gpu(compute_gop_s=900)], baseline=baseline) == [[[]]]


def test_a_baseline_of_other_hardware_passes_nothing():
    speeds.judge([[found := gpu()]], [gpu("GPU-b", name="T4")])
    assert (found.verdict, "baseline has neither" in found.reasons[0]) == ("unknown", True)
