"""The agent under kubelets that read weights back, and through an upgrade to one."""

import json
import time

import pytest

from nodetune.model import paths
from nodetune.node.tiers import observation
from tests.stand_ins.runtime import wait_until


def attached(runtime, *known):
    runtime.start_agent()
    runtime.accept(known)
    return runtime


def start_one_of_each(runtime):
    traits = [{"tier": "critical"}, {"namespace": "kube-system"}, {}, {"tier": "batch"}]
    started = [runtime.run_pod(80, **each) for each in traits]
    runtime.settle()
    return started


def settings(runtime, started):
    return [runtime.setting(pod) for pod in started]


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ({"kubelet": "v1.35.0"}, [10000, 10000, 10000, "idle"]),
        ({"kubelet": "v1.36.0"}, [80, 80, 80, "idle"]),
        ({"kubelet": None}, [80, 80, 80, "idle"]),
        ({"kubelet": "v1.36.0", "kernel": "6.8.0"}, [80, 80, 80, 1]),
    ],
)
def test_the_kubelet_and_the_kernel_decide_what_is_set(make_runtime, versions, expected):
    runtime = attached(make_runtime(**versions))
    assert settings(runtime, start_one_of_each(runtime)) == expected


def test_weights_come_down_when_a_new_kubelet_is_installed_before_it_starts(make_runtime):
    runtime = attached(make_runtime(kubelet="v1.35.0"))
    started = start_one_of_each(runtime)
    runtime.kubelet.install("v1.36.0")
    wait_until(lambda: runtime.status()["mode"][0] == "lower")
    assert settings(runtime, started) == [80, 80, 80, "idle"]
    runtime.kubelet.start()
    wait_until(lambda: "kubelet 1.36" in runtime.status()["mode"][1])
    assert settings(runtime, started) == [80, 80, 80, "idle"]


def test_weights_are_raised_once_an_old_kubelet_has_started(make_runtime):
    runtime = attached(make_runtime(kubelet=None))
    started = start_one_of_each(runtime)
    runtime.kubelet.install("v1.34.0")
    runtime.kubelet.start()
    wait_until(lambda: runtime.status()["mode"][0] == "raise")
    assert settings(runtime, started) == [10000, 10000, 10000, "idle"]


def test_an_earlier_releases_weights_come_down_without_waiting_for_the_runtime(make_runtime):
    runtime = make_runtime(kubelet="v1.36.0", kernel="6.8.0")
    critical, batch = runtime.make_pod(10000, tier="critical"), runtime.make_pod(1, tier="batch")
    (runtime.cgroup(batch) / "cpu.idle").write_text("1\n")
    rows = {
        pod["linux"]["cgroup_parent"][1:]: row
        for pod, row in ((critical, [39, False, [10000]]), (batch, [20, False, [100]]))
    }
    runtime.kubelet.write(paths.AGENT_ORIGINALS, json.dumps({"version": 1, "cgroups": rows}))
    runtime.start_agent()
    wait_until(lambda: runtime.status()["mode"][0])
    assert settings(runtime, [critical, batch]) == [39, 1]


def test_a_normal_pod_is_lowered_while_it_takes_more_than_its_request(make_runtime):
    runtime = make_runtime(kubelet="v1.36.0")
    runtime.kubelet.write("/sys/devices/system/cpu/online", "0-15\n")
    _, _, normal, _ = start_one_of_each(attached(runtime))
    folder = runtime.cgroup(normal)

    def weight_while_it_uses(cpus):
        (folder / "new").write_text(f"usage_usec {int(cpus * time.monotonic() * 1e6)}\n")
        (folder / "new").replace(folder / "cpu.stat")
        return (folder / "cpu.weight").read_text().strip()

    wait_until(lambda: weight_while_it_uses(12) == "24")
    wait_until(lambda: weight_while_it_uses(0) == "80")


def test_status_gives_the_mode_and_a_stopping_pod(make_runtime):
    runtime = attached(make_runtime(kubelet="v1.36.0"))
    *_, batch = start_one_of_each(runtime)
    runtime.kubelet.write("/proc/77/status", "Name:\tsh\nShdPnd:\t0000000000000100\n")
    (runtime.cgroup(batch) / "cgroup.procs").write_text("77\n")
    wait_until(lambda: runtime.status().get("stopping"))
    observed = observation.Observer(str(runtime.root)).observe(agent_running=True)
    assert observed["tier_mode"] == "lower"
    assert "kubelet 1.36 reports a pod's weight" in " ".join(observation.notes(observed))
    [stopping] = [pod for pod in observed["tier_settings"].values() if pod["stopping"]]
    assert (stopping["tier"], stopping["live"]) == ("batch", (80, False))
