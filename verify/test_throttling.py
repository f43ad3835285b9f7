"""Real pods under load: their CPUs, their limits and their shares."""

import pytest

from nodetune.model.cpuset import CpuSet

FIRST_KUBELET_WITHOUT_QUOTA = (1, 33)


def test_pod_probe_sees_the_limited_control_throttled(pod_probe, say):
    """The pod probe detects throttling in a spinning pod with a limit of 100m.

    Fix: If the probe ran, turn the kubelet's cpuCFSQuota on.
    """
    periods, stall_ms = _throttling(pod_probe["control"])
    assert periods, "a spinning pod with a limit of 100m was never throttled"
    say(f"{periods} periods, for {stall_ms:.0f} ms each")


def test_guaranteed_pod_has_exclusive_cores(partitioned, pod_probe, say):
    """A Guaranteed test pod gets isolated CPUs that Burstable pods lack.

    Fix: Run `nodetune apply` with the node's profile.
    """
    cpus = CpuSet.parse(pod_probe["guaranteed"]["affinity"])
    shared = cpus & CpuSet.parse(pod_probe["critical"]["cpuset"])
    assert not shared, f"it shares CPUs {shared} with Burstable pods"
    assert cpus, "it had no threads"
    assert cpus <= partitioned.plan.isolated, f"it runs on {cpus}, which are not all isolated"
    say(f"CPUs {cpus}")


def test_guaranteed_pod_is_never_throttled(partitioned, pod_probe):
    """A Guaranteed test pod with more threads than CPUs is never throttled.

    Fix: Remove the limit that it names, or upgrade to kubelet 1.33.
    """
    pod = pod_probe["guaranteed"]
    periods, stall_ms = _throttling(pod)
    assert pod["container"]["usage_usec"], "it never ran"
    above = pod["throttled_ancestors"]
    assert not above, f"it was throttled by the limit on {', '.join(above)}"
    version = partitioned.kubelet.version
    if periods and version and version < FIRST_KUBELET_WITHOUT_QUOTA:
        pytest.skip("kubelets before 1.33 put a quota on exclusive CPUs too")
    assert not periods, f"it was throttled in {periods} periods, for {stall_ms:.0f} ms each"


def test_burstable_pod_can_use_the_whole_shared_pool(pod_probe, say):
    """A Burstable test pod's threads may use every CPU of its cpuset.

    Fix: Remove CPUAffinity= from the units, then restart containerd and the pods.
    """
    pod = pod_probe["critical"]
    assert pod["affinity"], "it had no threads"
    assert pod["affinity"] == pod["cpuset"], (
        f"its cpuset is {pod['cpuset']}, but its threads may use only {pod['affinity']}"
    )
    say(f"CPUs {pod['cpuset']}")


def test_batch_pod_is_idle_from_its_first_instruction(tiered, pod_probe):
    """A batch test pod is already in the idle tier when it starts.

    Fix: See `journalctl -u nodetune-agent`.
    """
    if tiered.node.runtime and not tiered.node.runtime.has_nri:
        pytest.skip("this runtime has no NRI, so ordering is not guaranteed")
    assert pod_probe["batch"]["idle_at_start"], "its first act found cpu.idle unset"


def test_critical_pod_wins_the_cpu_from_batch(least_critical_percent, pod_probe, say):
    """A critical test pod gets 90% of a CPU that a batch pod wants, or 70-85% if unraised.

    Fix: See `journalctl -u nodetune-agent`.
    """
    assert pod_probe["batch"]["runnable"], "the batch pod did not contend for the CPU"
    critical, batch = (pod_probe[role]["pod"]["usage_usec"] for role in ("critical", "batch"))
    percent = 100 * critical / max(critical + batch, 1)
    least = least_critical_percent
    assert percent >= least, f"it got {percent:.0f}% of a contended CPU, and {least}% is due"
    say(f"{percent:.1f}% of a contended CPU")


def _throttling(pod):
    """Periods and the mean stall, at whichever of the pod's and the container's limit bit most."""
    stat = max(pod["pod"], pod["container"], key=lambda stat: stat["nr_throttled"])
    return stat["nr_throttled"], stat["throttled_usec"] / 1000 / max(stat["nr_throttled"], 1)
