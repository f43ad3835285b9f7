"""The checks whose faults a lab node cannot have, on stand-in measurements."""

import json
from types import SimpleNamespace

import pytest

from nodetune.checking.baseline import timer_p99_limit_us
from nodetune.cli.verify.html import report_page
from nodetune.model.errors import InputError
from nodetune.model.example import example_snapshot
from nodetune.model.profile import Limits, Profile
from nodetune.model.snapshot import Snapshot
from nodetune.node.platform import Platform
from verify import test_gpus as gpus
from verify import test_jitter as jitter
from verify import test_throttling as throttling
from verify import test_tiers as tiers
from verify import test_workloads as workloads


def run(lost=0.1, p99=20, **changed):
    loop = {
        "samples": 100,
        "lost_percent": lost,
        "p50_us": 5,
        "p99_us": p99,
        "p999_us": p99,
        "max_us": 2000,
        "buckets": [[5, 99], [p99, 1]],
    }
    counts = {
        "seconds": 4,
        "ticks": 1000,
        "steal_percent": 0,
        "ipis": {},
        "softirqs": {},
        "tasks": [{"name": "nodetune-noise", "pid": 9, "owner": "probe", "ms": 1, "times": 1}],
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
        {"emulated": False}, measured, [run(lost=30)], pytest.fail, faults.extend, print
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
    context, faults = (
        SimpleNamespace(node=Platform(example_snapshot()), audit={"containers": containers}),
        [],
    )
    workloads.test_critical_pods_have_cpus_near_their_gpus(
        context, [{"cgroup": "p", "exclusive": True}], faults.extend
    )
    assert faults == ["far has CPUs 2-3, and its GPUs are near 48-95,144-191"]


def expect_none(faults):
    assert not (faults := list(faults)), faults


@pytest.mark.parametrize("unread", [{"timer": None}, {"timer": {"samples": 0}}, {"gaps": None}])
def test_latency_limits_fail_a_loop_that_gave_no_reading(unread):
    context = SimpleNamespace(profile=Profile(limits=Limits(timer_p99_us=50, gap_max_us=5000)))
    config = SimpleNamespace(getoption=lambda name: None)
    jitter.test_latency_is_within_its_limits(context, [run()], config, expect_none)
    with pytest.raises(AssertionError, match=f"CPU 6 .* {next(iter(unread))} loop gave no reading"):
        jitter.test_latency_is_within_its_limits(context, [run(**unread)], config, expect_none)


@pytest.mark.parametrize(("subject", "control"), [({"gaps": None}, {}), ({}, {"gaps": None})])
def test_lost_time_fails_a_loop_that_gave_no_reading(subject, control):
    with pytest.raises(AssertionError, match="busy loop gave no reading"):
        jitter.test_isolated_cpus_lose_less_time_than_the_control(
            {"emulated": False},
            [run(**subject)],
            [run(lost=30, **control)],
            pytest.fail,
            expect_none,
            print,
        )


@pytest.mark.parametrize(
    ("subject", "control", "reason"), [(6, 0, "/proc/interrupts"), (0, 1000, "measured no CPU")]
)
def test_no_ticks_counts_only_where_ticks_could_be_seen(subject, control, reason):
    context = SimpleNamespace(
        plan=SimpleNamespace(profile=Profile(), nohz_full=True), node=Platform(example_snapshot())
    )
    with pytest.raises(AssertionError, match=reason):
        jitter.test_busy_isolated_cpus_take_no_ticks(
            context, None, [run(cpu=subject, ticks=0)], [run(ticks=control)], expect_none, print
        )


def test_no_other_tasks_counts_only_where_tasks_could_be_seen():
    with pytest.raises(AssertionError, match="cannot read which tasks ran"):
        jitter.test_isolated_cpus_run_no_other_tasks([run(tasks=[])], [run(tasks=[])], expect_none)


def probe_pod(throttled=0, **changed):
    stat = {"nr_throttled": throttled, "throttled_usec": 0, "usage_usec": 100}
    return {"pod": stat, "container": stat, "throttled_ancestors": [], **changed}


@pytest.mark.parametrize(
    ("pod", "reason"),
    [
        (probe_pod(throttled_ancestors=["/kubepods.slice"]), "the limit on /kubepods.slice"),
        (probe_pod(throttled=3), "in 3 periods"),
    ],
)
def test_a_throttled_guaranteed_pod_fails_under_a_kubelet_of_unknown_version(pod, reason):
    context = SimpleNamespace(kubelet=SimpleNamespace(version=None))
    with pytest.raises(AssertionError, match=reason):
        throttling.test_guaranteed_pod_is_never_throttled(context, {"guaranteed": pod})


def test_a_win_against_a_batch_pod_that_wanted_no_cpu_is_no_pass():
    pods = {"critical": probe_pod(), "batch": {"runnable": 0, "pod": {"usage_usec": 0}}}
    with pytest.raises(AssertionError, match="did not contend"):
        throttling.test_critical_pod_wins_the_cpu_from_batch(None, pods, print)


def test_a_container_whose_gpu_access_is_unknown_fails():
    with pytest.raises(AssertionError, match="cannot join the cgroup of a/b/c"):
        gpus.test_pods_still_reach_their_gpus(
            [{"name": "a/b/c", "allowed": None}], expect_none, print
        )


def test_a_pinned_pod_whose_gpus_cannot_be_found_fails():
    context = SimpleNamespace(node=Platform(example_snapshot()), audit={"containers": []})
    pod = {"namespace": "a", "name": "b", "cgroup": "p", "exclusive": True, "gpu": True}
    with pytest.raises(AssertionError, match="/proc/driver/nvidia/gpus"):
        workloads.test_critical_pods_have_cpus_near_their_gpus(context, [pod], expect_none)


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


@pytest.mark.parametrize("text", ["[" * 100_000, '{"version": 1, "hosts": {"a": 1}}', "\0"])
def test_a_malformed_baseline_is_bad_input(tmp_path, text):
    (tmp_path / "baseline.json").write_text(text)
    with pytest.raises(InputError, match=r"baseline\.json"):
        timer_p99_limit_us(tmp_path / "baseline.json")
