"""Mistakes in the running critical pods' own specifications."""

import pytest

from nodetune.model.cpuset import CpuSet

pytestmark = pytest.mark.workload


@pytest.fixture
def critical_pods(examination):
    return [pod for pod in examination.audit["pods"] if pod["tier"] == "critical"]


def test_critical_pods_are_not_throttled(critical_pods, expect_none, say):
    expect_none(
        f"{pod['namespace']}/{pod['name']} is throttled by its CPU limit "
        f"in {pod['throttled_percent']:.0f}% of periods"
        for pod in critical_pods
        if pod["throttled_percent"]
    )
    say(f"{len(critical_pods)} pods")


def test_critical_pods_have_cpus_near_their_gpus(examination, critical_pods, expect_none):
    cpus_near = {gpu.pci: gpu.cpus for gpu in examination.node.machine.gpus}
    pinned = {pod["cgroup"] for pod in critical_pods if pod["exclusive"]}
    expect_none(
        f"{container['name']} has CPUs {container['cpuset']}, and its GPUs are near {near}"
        for container in examination.audit["containers"]
        if container["pod_cgroup"] in pinned
        and (near := CpuSet.union(cpus_near.get(gpu, CpuSet()) for gpu in container["gpus"]))
        and not CpuSet.parse(container["cpuset"]) & near
    )
