"""The kubelet hands out CPUs as planned."""

import pytest

from nodetune.model import paths
from nodetune.model.cpuset import CpuSet


def test_kubelet_is_healthy(context):
    """The kubelet's health endpoint answers.

    Fix: See `journalctl -u kubelet`.
    """
    error = context.kubelet_error
    assert not error, f"the kubelet does not answer: {error}"


@pytest.mark.needs_applied("kubelet", "containerd", "memlock")
def test_no_setting_was_left_out(context, expect_none, say):
    """The kubelet and the runtime last started with all that the plan has for them.

    Fix: Remove the cause, then apply or reboot.
    """
    expect_none(context.node.start_notes())
    say("; ".join(context.node.start_notes(paths.start_error)))


@pytest.mark.needs_applied("kubelet")
def test_kubelet_runs_the_static_cpu_manager(partitioned, expect_none):
    """The kubelet gives Guaranteed pods exclusive CPUs, by its checkpoint, files and flags.

    Fix: Remove whatever overrules nodetune's settings, and apply again.
    """
    kubelet = partitioned.kubelet
    undone = partitioned.node.snapshot.value(paths.KUBELET_UNDONE)
    assert not undone, undone
    partitioned.read(kubelet.checkpoint_path)
    # The running kubelet writes its policy there as it starts.
    policy = kubelet.checkpoint_policy() or "unknown"
    assert policy == "static", f"by its checkpoint, the kubelet's CPU manager policy is {policy}"
    asked, settings = partitioned.plan.profile.kubelet, kubelet.settings()
    due = {"cpuManagerPolicy": "static", "reservedSystemCPUs": str(partitioned.plan.housekeeping)}
    if asked.topology_policy:
        due["topologyManagerPolicy"] = asked.topology_policy
    wrong = [
        f"the kubelet's {key} is {settings.get(key) or 'unset'}, not {value}"
        for key, value in due.items()
        if str(settings.get(key)) != value
    ]
    lacking = [name for name in asked.policy_options if not kubelet.has_option(name)]
    expect_none([*wrong, *(f"the kubelet lacks the policy option {name}" for name in lacking)])


@pytest.mark.needs_applied("kubelet")
def test_kubelet_checkpoint_fits_its_settings(partitioned):
    """The kubelet would start again on its CPU manager checkpoint.

    Fix: Drain the node, and run `nodetune apply` with its profile.
    """
    kubelet = partitioned.kubelet
    partitioned.read(kubelet.checkpoint_path)
    fits = kubelet.checkpoint_fits(partitioned.node.machine.online)
    assert fits, f"{kubelet.checkpoint_path} is stale, and would stop the kubelet's next start"


def test_pods_inherit_no_cpu_affinity(partitioned, expect_none):
    """No container's threads are confined to the housekeeping CPUs within a wider cpuset.

    Fix: Remove CPUAffinity= from the units, then restart containerd and the pods.
    """
    housekeeping = partitioned.plan.housekeeping
    confined = [
        f"{container['name']} has CPUs {cpuset}, "
        f"but its threads may use only {cpuset & housekeeping}"
        for container in partitioned.audit["containers"]
        if not (cpuset := CpuSet.parse(container["cpuset"])) <= housekeeping
        and CpuSet.parse(container["affinity"]) == cpuset & housekeeping
    ]
    unread = [
        f"cannot read cpuset.cpus.effective of {container['name']}"
        for container in partitioned.audit["containers"]
        if not container["cpuset"]
    ]
    expect_none([*confined, *unread])
