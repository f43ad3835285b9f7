"""The probes disturb no work: the pod probe runs only while the scheduler is kept away."""

import json
import signal
import subprocess
import sys
import time

import pytest

from nodetune.checking import probe_calls, probe_cordon, runner
from nodetune.checking.calls import CheckCall
from nodetune.fleet.rollout import drain
from nodetune.fleet.rollout.cluster import PROBE_ANNOTATION, Cluster
from nodetune.model.errors import NodetuneError, Unreachable
from nodetune.node.probes import audit, room, shell, static_pods
from nodetune.node.snapshots import live
from tests.stand_ins.fleet import StandInFleet
from tests.stand_ins.node_api import StandInNodeApi
from tests.verify.stand_in_host import StandInHost, answered

PROBE = CheckCall(static_pods.probe.bind("/m", [], [], "default", "tier", 1, {}), needs_cordon=True)
STOPPED = shell.ShellResult(0, "", "")
CONTROL = ["-k", "limited_control"]
THROTTLED = {"nr_throttled": 9, "throttled_usec": 9000}
LIMITED = {"idle_at_start": False, "cpuset": "0", "affinity": "0", "runnable": 1}
LIMITED |= {"throttled_ancestors": [], "pod": THROTTLED, "container": THROTTLED}
MEASURED = {"measured_s": 5, "pods": {"control": LIMITED}}


def join(node):
    node.write("/var/lib/kubelet/kubeadm-flags.env", "KUBELET_KUBEADM_ARGS=--kubeconfig=/k\n")


@pytest.fixture
def api(node, tmp_path, monkeypatch):
    with StandInNodeApi(tmp_path, "gpu-0", node.platform().boot_id) as api:
        monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig))
        monkeypatch.setattr(probe_cordon, "_SETTLE_S", 0)
        monkeypatch.setattr(probe_cordon, "_LIFT_PATIENCE_S", 0)
        yield api


class Probing:
    """Runs a stand-in for the probe under a cordon, and notes the Node's state at each call."""

    def __init__(self, node, api):
        self._node, self._api = node, api
        self.calls, self.left = [], []

    def run(self, probe=lambda asked: asked.call.arguments, stop=lambda asked: STOPPED):
        def connection(call):
            if call.call.function is live.snapshot:
                return self._node.platform().snapshot
            self.calls.append(("stop" if call == probe_calls.STOP else "probe", self._api.cordoned))
            return stop(call) if call == probe_calls.STOP else probe(call)

        cordons = probe_cordon.ProbeCordons()
        return cordons.run(connection, PROBE, say=print, on_left=self.left.append)


@pytest.fixture
def probing(node, api):
    return Probing(node, api)


def raising(error):
    def step(call):
        raise error

    return step


def with_probes(node):
    host = StandInHost.tuned(node)
    host.probes = []
    host.run = lambda command, takes_s: host.probes.append(command) or (1, answered(MEASURED), "")
    return host


def test_a_standalone_kubelet_needs_no_cordon(node):
    [check] = runner.verify(with_probes(node), None, CONTROL)["checks"]
    assert check["status"] == "pass"


def test_no_pod_is_started_on_a_joined_node_that_is_not_cordoned(node):
    join(node)
    host = with_probes(node)
    [check] = runner.verify(host, None, CONTROL)["checks"]
    assert (check["status"], host.probes) == ("fail", [])


@pytest.mark.parametrize("check", ["limited_control", "noisy_control"])
def test_no_probe_runs_beside_a_slurm_job(node, check):
    host = with_probes(node)
    node.run_slurm_job()
    [found] = runner.verify(host, None, ["-k", check])["checks"]
    assert ("Slurm job 4711" in found["detail"], found["status"], host.probes) == (True, "fail", [])


def test_the_room_is_judged_after_the_cordon_with_a_pod_that_was_bound_meanwhile(api, probing):
    api.before_patch = lambda patch: None if api.pods else api.bind("late", cpu="6", memory="1Gi")
    assert probing.run()["bound"] == {"pods": 1, "millicpus": 6000, "memory": 1 << 30}
    assert (probing.calls, probing.left) == ([("probe", True)], [])
    assert (api.cordoned, api.annotations) == (False, {})


@pytest.mark.parametrize(
    ("bound", "huge_kib", "lacking"),
    [
        ({"pods": 108}, 0, "4 pods"),
        ({"millicpus": 5000}, 0, "2400 millicpus"),
        ({"memory": 9 << 30}, 0, "32 MiB"),
        ({"memory": 2 << 30}, 7 << 20, "32 MiB"),
    ],
)
def test_a_pod_that_has_yet_to_start_takes_up_room(monkeypatch, bound, huge_kib, lacking):
    meminfo = f"MemTotal: {10 << 20} kB\nHugetlb: {huge_kib} kB\n"
    monkeypatch.setattr(room.files, "read", lambda path: meminfo * (path == "/proc/meminfo"))
    monkeypatch.setattr(room.Cgroups, "of_pods", lambda self: [])
    monkeypatch.setattr(room, "containers", list)
    needed = {"pods": 4, "millicpus": 2400, "memory": 32 << 20}
    allocatable = {"pods": 110, "millicpus": 6000, "memory_reserved": 0}
    room.require(needed, allocatable, {})
    with pytest.raises(NodetuneError, match=f"they need {lacking}"):
        room.require(needed, allocatable, bound)


def test_where_the_cordon_is_refused_the_probe_does_not_run(api, probing):
    api.before_patch = lambda patch: 403
    with pytest.raises(NodetuneError, match="cannot cordon the Node gpu-0"):
        probing.run()
    assert (probing.calls, probing.left) == ([], [])


@pytest.mark.parametrize("when", ["before", "between the read and the patch"])
def test_someone_elses_cordon_stays(api, probing, when):
    def cordon(patch=None):
        api.merge({"spec": {"unschedulable": True}})

    if when == "before":
        cordon()
    api.before_patch = cordon
    probing.run()
    assert (probing.calls, probing.left) == ([("probe", True)], [])
    assert (api.cordoned, api.patches) == (True, [])


def test_a_rollout_that_begins_meanwhile_takes_the_cordon_over(api, probing):
    cluster = Cluster(api.kubeconfig, None)
    probing.run(lambda call: cluster.cordon("gpu-0"))
    assert (api.cordoned, probing.left) == (True, [])
    cluster.uncordon("gpu-0")
    assert (api.cordoned, api.annotations) == (False, {})


def test_a_second_verify_does_not_rely_on_the_cordon_of_the_first(node, api, probing):
    second = Probing(node, api)
    with pytest.raises(NodetuneError, match="another verify"):
        probing.run(lambda call: second.run())
    assert (second.calls, api.cordoned) == ([], False)


def test_the_cordon_of_a_killed_verify_is_named_and_lifted_by_no_one(api, probing):
    expired = {"annotations": {PROBE_ANNOTATION: str(time.time() - 1)}}
    api.merge({"metadata": expired, "spec": {"unschedulable": True}})
    probing.run()
    assert "kubectl uncordon gpu-0" in probing.left[0]
    cluster = Cluster(api.kubeconfig, None)
    cluster.cordon("gpu-0")
    cluster.uncordon("gpu-0")
    assert api.cordoned


@pytest.mark.parametrize(
    ("error", "is_stopped"),
    [(NodetuneError("no room"), False), (Unreachable("lost"), True), (KeyboardInterrupt(), True)],
)
def test_however_it_ends_the_probe_is_over_before_the_cordon_goes(api, probing, error, is_stopped):
    with pytest.raises(type(error)):
        probing.run(raising(error))
    assert probing.calls == [("probe", True), *[("stop", True)] * is_stopped]
    assert (api.cordoned, probing.left) == (False, [])


def test_a_probe_that_cannot_be_stopped_keeps_its_cordon_which_is_named(api, probing):
    with pytest.raises(Unreachable):
        probing.run(raising(Unreachable("lost")), raising(Unreachable("lost")))
    assert (api.cordoned, "may still be running" in probing.left[0]) == (True, True)


def test_an_uncordon_that_fails_is_tried_again(api, probing, monkeypatch):
    monkeypatch.setattr(probe_cordon, "_LIFT_PATIENCE_S", 60)
    monkeypatch.setattr(drain, "POLL_S", 0)
    statuses = iter([None, 500, 500, None])
    api.before_patch = lambda patch: next(statuses)
    probing.run()
    assert (api.cordoned, probing.left) == (False, [])


@pytest.fixture
def start_verify(node, api, tmp_path):
    """Starts the command on a joined stand-in, over SSH."""
    join(node)
    host = StandInHost.tuned(node)
    api.node["status"]["nodeInfo"]["bootID"] = node.platform().boot_id
    (tmp_path / "fleet").mkdir()
    with StandInFleet(tmp_path / "fleet") as fleet:
        results = {audit.audit: host.audit_answer(), static_pods.probe: MEASURED}
        fleet.add_node("n", node, results=results)
        inventory = fleet.inventory(tmp_path / "hosts.py", {"gpu-0": "n"})
        impatient = "from nodetune.checking import probe_cordon as p; p._LIFT_PATIENCE_S = 0"
        patched = "import nodetune.fleet.pyinfra_inventory"
        program = f"{patched}; {impatient}; import nodetune.cli.__main__"
        command = [
            sys.executable,
            "-c",
            program,
            "verify",
            inventory,
            "--json",
            "--allow-skip=pods",
        ]
        yield lambda: subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE)


def checks_of(process):
    hosts = json.loads(process.communicate()[0])["hosts"]
    return {check["id"]: check for check in hosts["gpu-0"]["checks"]}


def test_the_command_fails_a_host_that_it_could_not_uncordon(api, start_verify):
    api.before_patch = lambda patch: 500 if api.cordoned else None
    checks = checks_of(start_verify())
    assert checks["pod_probe_sees_the_limited_control_throttled"]["status"] == "pass"
    left = checks["probe_left_no_cordon"]
    assert (left["status"], "kubectl uncordon gpu-0" in left["detail"]) == ("fail", True)


def test_ctrl_c_during_the_cordons_request_leaves_no_cordon(api, start_verify):
    def interrupt_the_first(patch):
        if not api.cordoned:
            process.send_signal(signal.SIGINT)
            time.sleep(1)  # a slow server, which the command must wait for

    api.before_patch = interrupt_the_first
    process = start_verify()
    checks = checks_of(process)
    assert (process.returncode, len(api.patches), api.cordoned) == (130, 2, False)
    assert "probe_left_no_cordon" not in checks
