"""Free GPUs give right answers at their due speed, and the tuning keeps them fed."""

import pytest

from nodetune.node.gpu.selftest.results import BUSY, PASS

pytestmark = pytest.mark.gpu


@pytest.fixture
def launches(gpu_probe):
    return gpu_probe.launches or pytest.skip("no GPU is free and can run the kernels")


def test_free_gpus_pass_their_self_test(gpu_probe, expect_none, say):
    """Each GPU that nobody uses gives right results, and is not slow for its link or its model.

    Fix: Run `nodetune gpu test`, which shows all its figures.
    """
    assert gpu_probe.results, "NVML reports no GPU"
    expect_none(
        f"GPU {gpu.measurements.pci}: {reason}"
        for gpu in gpu_probe.results
        if gpu.verdict not in (PASS, BUSY)
        for reason in gpu.reasons
    )
    if not gpu_probe.gpus:
        pytest.skip("every GPU is busy")
    say(f"{len(gpu_probe.gpus)} of {len(gpu_probe.results)} GPUs are free")


def test_launch_probe_sees_the_starved_control(launches, say):
    """With the kubelet's weights, batch load on its CPU costs the control over half of its feed.

    Fix: Run it again. The control is due a quarter of the CPU, so the load did not run.
    """
    alone, control = launches.alone.feed_percent, launches.control.feed_percent
    assert control < alone / 2, f"the GPU worked {control}% of the time, and {alone}% with no load"
    say(f"the GPU worked {control}% of the time")


def test_launches_from_an_isolated_cpu_are_more_prompt_than_the_control(partitioned, launches, say):
    """From an isolated CPU, the slowest launches in a thousand return sooner than the control's.

    Fix: See the jitter checks, which name what disturbs the CPU.
    """
    alone, control = launches.alone, launches.control
    assert alone.p999_us < control.p999_us, (
        f"p99.9 is {alone.p999_us} µs on CPU {launches.cpu}, and {control.p999_us} µs beside load"
    )
    say(f"p50 {alone.p50_us} µs, p99 {alone.p99_us} µs, p99.9 {alone.p999_us} µs")


def test_a_critical_cgroup_keeps_its_gpu_fed_beside_batch_load(
    least_critical_percent, launches, say
):
    """With the agent's weights, a feed loop keeps 90% of its work, or 70-85% if unraised.

    Fix: See `journalctl -u nodetune-agent`.
    """
    percent = 100 * launches.critical.feed_percent / launches.alone.feed_percent
    least = least_critical_percent
    assert percent >= least, f"it kept {percent:.0f}% of its feed, and {least}% is due"
    say(f"{percent:.0f}% of its feed, with launches at {launches.critical.p999_us} µs at p99.9")
