"""The checks whose faults a lab node cannot have, on stand-in measurements."""

import json
from types import SimpleNamespace

import pytest

from nodetune.checking.baseline import timer_p99_limit_us
from nodetune.errors import InputError
from nodetune.model.example import example_snapshot
from nodetune.model.platform import Platform
from nodetune.model.snapshot import Snapshot
from nodetune.report.html import report_page
from verify import test_jitter as jitter
from verify import test_throttling as throttling
from verify import test_tiers as tiers
from verify import test_workloads as workloads


def run(lost=0.1, p99=20, **changed):
    loop = {"lost_percent": lost, "p99_us": p99, "max_us": 2000, "buckets": [[5, 99], [p99, 1]]}
    counts = {
        "seconds": 4,
        "ticks": 1000,
        "steal_percent": 0,
        "tasks": [{"name": "nodetune-noise"}],
    }
    return {
        "cpu": 6,
        "role": "isolated",
        "condition": "idle",
        "gaps": loop,
        "timer": loop,
        **counts,
        **changed,
    }


@pytest.mark.parametrize(
    "blind", [{"ticks": 0}, {"tasks": []}, {"gaps": {"max_us": 20}}, {"timer": None}]
)
def test_a_jitter_probe_that_cannot_see_the_control_fails_itself(blind):
    jitter.test_jitter_probe_sees_the_noisy_control([run()], print)
    with pytest.raises(AssertionError):
        jitter.test_jitter_probe_sees_the_noisy_control([run(**blind)], print)


def test_a_pod_probe_that_cannot_see_throttling_fails_itself():
    stat = {"nr_throttled": 0, "throttled_usec": 0}
    with pytest.raises(AssertionError, match="never throttled"):
        throttling.test_pod_probe_sees_the_limited_control_throttled(
            {"control": {"pod": stat, "container": stat}}, print
        )


def test_on_real_hardware_lost_time_is_held_against_the_control():
    faults = []
    measured = [run(lost=1), run(lost=9, cpu=7)]
    jitter.test_isolated_cpus_lose_less_time_than_the_control(
        {"emulated": False}, measured, [run(lost=30)], faults.extend, print
    )
    assert [fault[:23] for fault in faults] == ["CPU 7 (idle): lost 9.0%"]


def test_a_sched_ext_scheduler_fails_the_tiers():
    node = Platform(Snapshot({"/sys/kernel/sched_ext/state": "enabled\n"}))
    with pytest.raises(AssertionError, match="sched_ext"):
        tiers.test_scheduler_honours_tiers(SimpleNamespace(node=node))


def test_a_pinned_pod_on_the_other_socket_from_its_gpu_is_named():
    containers = [
        {"pod_cgroup": "p", "name": name, "cpuset": cpus, "gpus": ["0001:10:00.0"]}
        for name, cpus in (("far", "2-3"), ("near", "50-51"))
    ]
    examination, faults = (
        SimpleNamespace(node=Platform(example_snapshot()), audit={"containers": containers}),
        [],
    )
    workloads.test_critical_pods_have_cpus_near_their_gpus(
        examination, [{"cgroup": "p", "exclusive": True}], faults.extend
    )
    assert faults == ["far has CPUs 2-3, and its GPUs are near 48-95,144-191"]


def fleet(*p99s):
    measured = ({"jitter": {"emulated": False, "runs": [run(p99=p99)]}} for p99 in p99s)
    return {f"gpu-{n}": {"checks": [], "measurements": m} for n, m in enumerate(measured)}


def test_the_report_names_the_outliers():
    outliers = report_page(fleet(20, 22, 400)).split("Outliers")[1].split("<h2")[0]
    assert ("gpu-2" in outliers, "gpu-1" in outliers) == (True, False)


def test_a_baseline_gives_a_limit_or_is_refused(tmp_path):
    path = tmp_path / "baseline.json"
    path.write_text(json.dumps({"version": 1, "hosts": fleet(20, 30)}))
    assert timer_p99_limit_us(path) == 70
    path.write_text(json.dumps({"version": 1, "hosts": {}}))
    with pytest.raises(InputError, match="no jitter measurements"):
        timer_p99_limit_us(path)
