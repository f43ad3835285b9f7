"""The agent is enforcing, and was there before the first pod."""

import json

import pytest

from nodetune.model import paths, tiers
from nodetune.node.kubelet import cpu_weights
from nodetune.node.tiers.observation import describe_placement, observe_window
from nodetune.node.tiers.policy.weights import settings

REREADS, REREAD_WINDOW_S = 3, 2


def test_agent_is_running(tiered):
    """The tier agent is running and not frozen.

    Fix: See `journalctl -u nodetune-agent`.
    """
    assert tiered.audit["agent"] != "not running", f"{paths.AGENT_UNIT} is not running"
    assert not tiered.audit["agent_frozen"], f"{paths.AGENT_UNIT} is frozen"


@pytest.mark.needs_applied("containerd", "memlock")  # either may hold the runtime's restart
def test_agent_is_attached_over_nri(tiered):
    """The runtime waits for the agent before it starts a pod.

    Fix: See `journalctl -u nodetune-agent`.
    """
    _skip_without_nri(tiered)
    assert tiered.audit["agent"] == "attached", f"the agent is {tiered.audit['agent']}"


@pytest.mark.needs_applied("containerd", "memlock")
def test_agent_attached_before_the_kubelet_started(tiered, say):
    """In this boot, the agent was there before the kubelet could start a pod.

    Fix: Reboot, and consider tiers.gate = "strict".
    """
    _skip_without_nri(tiered)
    if tiered.node.flavour.embedded_runtime:
        pytest.skip("one unit runs the runtime and the kubelet, so ordering is not guaranteed")
    files = tiered.node.snapshot.files
    assert paths.FIRST_ATTACH in files, "the agent has not attached since this boot"
    try:
        first = json.loads(files[paths.FIRST_ATTACH])
        attached_s, kubelet_started_s = float(first["attached_s"]), first["kubelet_started_s"]
    except (ValueError, KeyError, TypeError):
        pytest.fail(f"{paths.FIRST_ATTACH} is damaged, so the order is unknown until a reboot")
    if kubelet_started_s and paths.AGENT_DUE_AT_BOOT not in files:
        pytest.skip("tiers were turned on during this boot; the order holds from the next")
    assert not kubelet_started_s, (
        f"the kubelet started {kubelet_started_s:.0f} s into this boot, "
        f"and the agent first attached at {attached_s:.0f} s"
    )
    say(f"{attached_s:.0f} s into this boot")


def test_scheduler_honours_tiers(tiered):
    """No sched_ext scheduler, which would ignore tiers, is attached.

    Fix: Unload it.
    """
    state = tiered.node.snapshot.value("/sys/kernel/sched_ext/state")
    assert state != "enabled", "a sched_ext scheduler is attached, and cgroup tiers do nothing"


def test_pods_have_their_tier_settings(tiered, expect_none, say):
    """Each pod's cgroup has the weight and idle flag that its tier calls for.

    Fix: Restart nodetune-agent.service.
    """
    observed = _once_settled(tiered, lambda each: _wrong_settings(tiered, each))
    expect_none(_wrong_settings(tiered, observed))
    say(f"{len(observed['tier_settings'])} pods, in the mode {_mode(tiered, observed)}")


@pytest.mark.needs_applied("kubelet")
def test_pods_have_their_placement(tiered, expect_none, say):
    """With `gpu-local`, GPU pods are kept near their GPUs and batch pods away, where they fit.

    Fix: Restart nodetune-agent.service.
    """
    if not tiered.plan.profile.tiers.places_pods:
        pytest.skip("the profile places no pods")
    observed = _once_settled(tiered, _misplaced)
    expect_none(_misplaced(observed))
    say(f"{sum(bool(pod['placement']) for pod in observed['pods'])} pods are kept on fewer CPUs")


def _misplaced(observed):
    if not observed["knows_shared_pool"]:
        return ["cannot read the shared pool in the kubelet's cpu_manager_state"]
    return [
        f"{pod['namespace']}/{pod['name']} has "
        + (describe_placement(pod) or f"only CPUs {pod['placement']}")
        for pod in observed["pods"]
        if pod["placement"] != pod["wanted_placement"]
    ]


def _once_settled(tiered, faults_in):
    """Observe again while there are faults: a pod that starts or ends soon changes the others."""
    observed = tiered.audit
    for _ in range(REREADS):
        if faults_in(observed) and observed["pods_changed"]:
            observed = tiered.call(observe_window, REREAD_WINDOW_S)
    return observed


def _mode(tiered, observed):
    """The agent's mode, unless this kubelet forbids it or no agent is running."""
    version = tiered.node.kubelet and tiered.node.kubelet.version
    mode, lowering = observed["tier_mode"], cpu_weights.lowering_mode(tiered.node.kernel_release)
    if version and version >= cpu_weights.READS_WEIGHTS_BACK:
        return lowering
    return mode or (tiers.RAISE if version else lowering)


def _wrong_settings(tiered, observed):
    pods = observed["tier_settings"]
    if unknown := observed["unidentified_pods"]:
        return [f"neither agent nor runtime knows the pod in {cgroup}" for cgroup in unknown]
    if unread := [cgroup for cgroup, pod in pods.items() if pod["live"] is None]:
        return [f"cannot read cpu.weight in /sys/fs/cgroup/{cgroup}" for cgroup in unread]
    # A normal pod's weight follows its CPU use, between the least and all of it.
    lowest, highest = (_settings(tiered, observed, kept) for kept in (0, 1))
    faults = []
    for cgroup, pod in pods.items():
        has, least, most = tiers.Setting(*pod["live"]), lowest[cgroup], highest[cgroup]
        if pod["resizing"]:
            least = most = tiers.WHILE_RESIZING
        if not least.in_force <= has.in_force <= most.in_force:
            due = str(least) if least == most else f"{least} to {most.weight}"
            faults.append(f"the {pod['tier']} pod {pod['name']} has {has}, not {due}")
    return faults


def _settings(tiered, observed, kept):
    pods = {
        cgroup: tiers.TieredPod(
            pod["tier"],
            pod["qos"],
            pod["kubelet_weight"],
            kept,
            pod["stopping"],
            pod["starved_threads"],
        )
        for cgroup, pod in observed["tier_settings"].items()
    }
    return settings(pods, _mode(tiered, observed), len(tiered.node.machine.online))


def _skip_without_nri(tiered):
    if tiered.node.runtime and not tiered.node.runtime.has_nri:
        pytest.skip("this runtime has no NRI, so ordering is not guaranteed")


def test_recorder_is_running(context):
    """The flight recorder's service is running, so `nodetune why` will have an answer.

    Fix: See `journalctl -u nodetune-recorder`.
    """
    if not context.plan.has_recorder:
        pytest.skip("the profile turns it off, or the node has no kubelet")
    assert context.node.is_running(paths.RECORDER_UNIT), f"{paths.RECORDER_UNIT} is not running"
