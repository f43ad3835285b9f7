"""Mistakes in the running critical pods' own specifications."""

import pytest

from nodetune.model.cpuset import CpuSet
from nodetune.node.gpu.health import faults
from nodetune.node.probes.placement import is_below

pytestmark = pytest.mark.workload


@pytest.fixture
def critical_pods(context, expect_none):
    expect_none(context.audit["unread_pods"])
    return [pod for pod in context.audit["pods"] if pod["tier"] == "critical"]


def test_critical_pods_are_not_throttled(context, critical_pods, expect_none, say):
    """No CPU limit held back a critical pod in a 2 s window.

    Fix: Raise or remove the limit.
    """
    from_above = [
        f"{pod['namespace']}/{pod['name']} is throttled by the limit on {path}"
        for path, ancestor in context.audit["ancestors"].items()
        for pod in critical_pods
        if ancestor["nr_throttled"] > 0 and is_below(pod["cgroup"], path)
    ]
    by_its_own = [
        f"{pod['namespace']}/{pod['name']} is throttled by its CPU limit "
        f"in {pod['throttled_percent']:.0f}% of periods"
        for pod in critical_pods
        if pod["throttled_percent"]
    ]
    expect_none([*from_above, *by_its_own])
    say(f"{len(critical_pods)} pods")


def test_critical_pods_have_cpus_near_their_gpus(context, critical_pods, expect_none):
    """Each critical pod with exclusive CPUs has some on the NUMA node of one of its GPUs.

    Fix: Set a Topology Manager policy, and recreate the pod.
    """
    cpus_near = {gpu.pci: gpu.cpus for gpu in context.node.machine.gpus}
    pinned = {pod["cgroup"] for pod in critical_pods if pod["exclusive"]}
    located = {c["pod_cgroup"] for c in context.audit["containers"] if c["gpus"]}
    unread = [
        f"cannot find the GPUs of {pod['namespace']}/{pod['name']} in /proc/driver/nvidia/gpus"
        for pod in critical_pods
        if pod["cgroup"] in pinned - located
        and pod["gpu"]
        and faults.nvidia_addresses(context.node.machine, context.node.snapshot)
    ]
    far = [
        f"{container['name']} has CPUs {container['cpuset']}, and its GPUs are near {near}"
        for container in context.audit["containers"]
        if container["pod_cgroup"] in pinned
        and (near := CpuSet.union(cpus_near.get(gpu, CpuSet()) for gpu in container["gpus"]))
        and not CpuSet.parse(container["cpuset"]) & near
    ]
    expect_none([*far, *unread])
