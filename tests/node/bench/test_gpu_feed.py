"""The feed loop in real cgroups, on the stand-in for NVIDIA's driver."""

import os
from functools import partial

import pytest

from nodetune.fleet import bench
from nodetune.fleet.gpus.selftest import kernels
from nodetune.model import tiers
from nodetune.model.errors import NodetuneError
from nodetune.node.bench import gpu_feed, launch_probe, tier_benchmark
from nodetune.node.bench.arena import Arena
from nodetune.node.function import node_function
from tests.fleet.test_bundle import call


@pytest.fixture
def cgroups():
    try:
        with Arena():
            pass
    except NodetuneError as error:
        pytest.skip(str(error))


@pytest.mark.quiet
def test_tiers_keep_a_gpu_fed_on_a_cpu_where_the_kubelets_weights_do_not(driver, cgroups):
    driver.load_driver({"pid": 4711}, {})
    cpu = max(os.sched_getaffinity(0))
    found = call(launch_probe.probe, kernels(), str(cpu), "", tiers.RAISE, 8, str(driver.root))
    assert (found.gpu, found.cpu) == ("GPU-1", cpu)
    assert found.control.feed_percent < 0.5 * found.alone.feed_percent
    assert found.critical.feed_percent > 0.9 * found.alone.feed_percent


def test_bench_has_a_row_for_each_arm_where_a_gpu_is_free(driver, cgroups, monkeypatch):
    compare = tier_benchmark.compare
    monkeypatch.setattr(tier_benchmark, "compare", lambda *given: compare(*given[:2], 0.05, 1))
    measure = partial(gpu_feed.bench, kernels(), True, str(driver.root))
    assert measure() == []
    driver.load_driver({"capability": 70})
    assert measure() == []
    driver.load_driver({"capability": 70}, {})
    rows = measure()
    assert [row["arm"] for row in rows[:3]] == ["alone", "stock", "tiers"]
    assert all(row["workload"] == "gpu-feed" and 0 < row["median"] <= 100 for row in rows)


@node_function()
def one_row() -> list[dict[str, str]]:
    return [{"workload": "feed"}]


def test_a_faulty_gpu_is_named_and_the_other_rows_are_kept(driver):
    driver.load_driver({"init_error": 802})
    on_a_gpu = gpu_feed.bench.bind(kernels(), True, str(driver.root))
    results = bench.run(bench.Benchmark(one_row.bind(), "", on_a_gpu), None, None)
    assert results.rows == [{"host": "local", "workload": "feed"}]
    assert "GPU-0: cuInit failed with error 802" in results.errors["local"]
