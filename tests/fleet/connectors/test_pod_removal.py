"""The connector's privileged pod is always removed, or else named."""

import json
import re
import signal
import subprocess
import sys
import threading
import time

import pytest

from tests import forks

# Says when it has handled a signal. Its last line has each host's error, or null.
RUN = """
import gevent, json, sys
from nodetune.fleet import pyinfra_inventory, interrupt, parallel
from nodetune.fleet.connectors import created_pod
from nodetune.kube import retry
import tenacity
created_pod.REMOVAL_S, retry.BACKOFF = float(sys.argv[2]), tenacity.wait_fixed(0.02)
def tell():
    interrupt.requested.wait()
    print("interrupted", flush=True)
gevent.spawn(tell)
remotes = pyinfra_inventory.load(sys.argv[1])
found = parallel.each(remotes, lambda remote: remote.run("true") and None)
print(json.dumps([error and str(error) for error in found.values()]))
"""
GPU_0 = "@kubernetes/gpu-0"
OURS = {"nodetune.io/connector": "true"}


def run(hosts=GPU_0, removal_s=60):
    done = forks.python("-c", RUN, hosts, removal_s)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def start(removal_s=60):
    return subprocess.Popen(
        [sys.executable, "-c", RUN, GPU_0, str(removal_s)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(running):
    with running:  # `communicate` would miss what `readline` has buffered
        stdout, stderr = running.stdout.read(), running.stderr.read()
    assert (running.returncode, "Traceback" in stderr) == (0, False), stderr
    return json.loads(stdout.splitlines()[-1]), stderr


def refuse(api, refused_method, *statuses):
    """Answers each pod's first requests with these."""
    left = {}

    def before(method, name):
        if method == refused_method:
            return next(left.setdefault(name, iter(statuses)), None)
        return None

    api.before = before


def hold(api, held_method, then=None):
    """Holds the first such request. Returns the events of its arrival and of its release."""
    arrived, released = threading.Event(), threading.Event()

    def before(method, name):
        if method == held_method and not arrived.is_set():
            arrived.set()
            released.wait()
            return then
        return None

    api.before = before
    return arrived, released


def interrupt(running, arrived):
    assert arrived.wait(120)
    running.send_signal(signal.SIGINT)
    assert running.stdout.readline() == "interrupted\n"


def test_the_pod_is_pinned_by_digest_known_to_the_node_and_removed(api):
    assert run() == ([None], "")
    [pod] = api.created
    [container] = pod["spec"]["containers"]
    assert re.fullmatch(r"docker\.io/library/busybox\S*@sha256:[0-9a-f]{64}", container["image"])
    assert (api.greeted, api.pods) == ([[pod["metadata"]["uid"]]], {})


def test_a_pod_that_the_run_has_just_deleted_is_still_its_own(api):
    again = "parallel.each(pyinfra_inventory.load(sys.argv[1]), lambda remote: remote.run('true'))"
    forks.output_of("-c", RUN + again, GPU_0, "60")
    first, second = (pod["metadata"]["uid"] for pod in api.created)
    assert api.greeted == [[first], [first, second]]


def test_a_delete_that_fails_is_tried_again(api):
    refuse(api, "DELETE", 500)
    assert run("@kubernetes/gpu=true") == ([None, None], "")
    assert (len(api.created), api.pods) == (2, {})


def test_a_pod_that_someone_else_has_removed_counts_as_gone(api):
    refuse(api, "DELETE", 404)
    assert run() == ([None], "")


@pytest.mark.parametrize("status", [500, 403])
def test_a_pod_that_cannot_be_removed_fails_its_host_by_name(api, status):
    refuse(api, "DELETE", *[status] * 100)
    [error], stderr = run(removal_s=0.1)
    [name] = api.pods
    assert f"kube-system/{name} may remain" in error
    assert f"kubectl delete pod --namespace kube-system {name}" in stderr


def test_a_pod_that_was_refused_is_not_said_to_remain(api):
    api.before = lambda method, name: 403
    [error], stderr = run()
    assert ("refused" in error, "may remain" in error + stderr) == (True, False)


def test_a_post_without_an_answer_is_repeated_under_the_same_name(api):
    posted = []

    def before(method, name):
        posted.extend([name] * (method == "POST"))
        return 504 if len(posted) == 1 else None

    api.before = before
    assert run() == ([None], "")
    assert (len(posted), len(set(posted)), api.pods) == (2, 1, {})


def test_a_signal_lets_the_post_finish_and_then_removes_the_pod(api):
    arrived, released = hold(api, "POST")
    with start() as running:
        interrupt(running, arrived)
        # A DELETE that did not wait for the POST would come at once, and find nothing.
        too_early = api.deleting.wait(0.5)
        released.set()
        assert finish(running) == (["interrupted"], "")
    assert (too_early, len(api.created), api.pods) == (False, 1, {})


def test_a_signal_does_not_cut_the_removal_short(api):
    arrived, released = hold(api, "DELETE", then=500)
    with start() as running:
        interrupt(running, arrived)
        released.set()
        assert finish(running) == ([None], "")
    assert api.pods == {}


def test_a_pod_whose_post_outlasts_the_time_limit_is_named(api):
    arrived, released = hold(api, "POST")
    with start(removal_s=0.1) as running:
        interrupt(running, arrived)
        [error], _ = finish(running)
    released.set()
    assert re.match(r"interrupted; its privileged pod kube-system/\S+ may remain", error)


def test_a_second_signal_names_the_pods_that_it_leaves(api):
    arrived, released = hold(api, "DELETE", then=500)
    with start() as running:
        interrupt(running, arrived)
        running.send_signal(signal.SIGINT)
        _, stderr = running.communicate()
    released.set()
    [name] = api.pods
    assert f"kube-system/{name} may remain" in stderr


def test_plain_pyinfra_fails_where_its_pod_remains(api):
    refuse(api, "DELETE", 403)
    done = forks.python("-m", "pyinfra", GPU_0, "exec", "--", "true")
    [name] = api.pods
    assert (done.returncode, f"kube-system/{name} may remain" in done.stderr) == (1, True)


def test_only_the_ended_pods_of_dead_runs_are_swept_whatever_the_names(api):
    api.add_pod("nodetune-connector-tenant", "gpu-0", "Succeeded", {})
    api.add_pod("nodetune-connector-live", "gpu-0", "Running", OURS)
    api.add_pod("nodetune-connector-dead", "gpu-0", "Failed", OURS)
    api.add_pod("nodetune-connector-taken", "gpu-0", "Failed", OURS)

    def take_the_name(method, name):
        if name.endswith("taken"):
            api.add_pod(name, "gpu-0", "Running", {})

    api.before = take_the_name
    assert run() == ([None], "")
    assert [name.rpartition("-")[2] for name in api.pods] == ["tenant", "live", "taken"]


# Three refreshes of `gpu top`, on more nodes than it asks at once. gpu-1's answer is damaged.
TOP = """
import sys
from nodetune.fleet import pyinfra_inventory, interrupt, parallel, remote
from nodetune.cli.gpu import command as gpu
from nodetune.fleet.gpus import sampling
parallel.PARALLEL, gpu._REFRESH_S, views = 1, 0, []
def call(self, *args, real=remote.Remote.call):
    return real(self, *args) if "gpu-1" in self.name else self.run("true") and {"problem": None}
def view(samples):
    views.append((list(samples.gpus), sorted(samples.notes | samples.errors)))
    if views[2:]:
        print(views[-1], file=sys.__stderr__, flush=True)
        input()
        interrupt.requested.set()
    return ""
remote.Remote.call, remote.Remote.snapshot = call, lambda self: gpu
gpu.machine = gpu.snapshot = None
sampling.require_root = sampling.read_gpus = sampling.nvidia_addresses = lambda *_: []
gpu.fleet_view = view
sys.exit(gpu.top.main(["@kubernetes/gpu=true"], standalone_mode=False))
"""


def test_gpu_top_keeps_one_pod_a_node_and_no_stream_between_refreshes(api, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", TOP], text=True, **pipes) as running:
        assert f"([{GPU_0!r}], [{GPU_0!r}, '@kubernetes/gpu-1'])" in running.stderr.readline()
        for _ in range(300):
            time.sleep(0.01 * bool(api.streams))
        assert (len(api.created), len(api.pods), api.streams) == (2, 2, set())
        running.communicate("\n")
    assert (running.returncode, api.pods) == (0, {})
