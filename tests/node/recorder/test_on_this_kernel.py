"""The recorder against the real scheduler and perf events, with pods in child cgroups."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nodetune.fleet import bundle
from nodetune.model import paths
from nodetune.model.profile import Tiers
from nodetune.node.metrics.recorder_status import RecorderStatus
from nodetune.node.recorder import perf
from nodetune.node.recorder.recall import recall
from nodetune.node.recorder.recorder import FlightRecorder
from nodetune.node.recorder.switch_log import SwitchLog
from nodetune.node.recorder.watch import watch
from tests.stand_ins.pod_cgroups import SPIN, PodCgroups, own_cgroup
from tests.stand_ins.runtime import wait_until

pytestmark = [
    pytest.mark.quiet,
    pytest.mark.skipif(not own_cgroup(), reason="it needs root, and cgroup v2"),
]
CPU = {max(os.sched_getaffinity(0))}
WAKES = "import time\nwhile True: time.sleep(0.004)"
SERVICE = """
import sys
from nodetune.model.profile import Profile
from nodetune.node.recorder import service
service._SAVE_LOSSES_EVERY_S = service._SAVE_QUIET_EVERY_S = 0.5
service.run(Profile(), sys.argv[1])
"""


@pytest.fixture
def node(tmp_path):
    with contextlib.closing(PodCgroups(tmp_path)) as made:
        yield made


@pytest.fixture
def with_perf():
    try:
        SwitchLog([*CPU]).close()
    except OSError as error:
        pytest.skip(f"perf events are not allowed: {error}")


def episode_of(node, seconds=2):
    found = watch("jobs/victim", seconds, str(node.root))
    assert found["episodes"], found
    return found["episodes"][0]


def shares(episode):
    return {culprit["name"]: culprit["share"] for culprit in episode["culprits"]}


def spin_in(node, cgroup, count=1):
    return [node.start(cgroup, SPIN, CPU) for _ in range(count)]


def test_the_neighbour_on_its_cpu_is_named_and_not_a_busy_one_elsewhere(node, with_perf):
    if not (elsewhere := os.sched_getaffinity(0) - CPU):
        pytest.skip("it needs two CPUs")
    spin_in(node, node.add_pod("victim", "critical"))
    spin_in(node, node.add_pod("beside"), 4)
    node.start(node.add_pod("elsewhere"), SPIN, elsewhere)
    episode = episode_of(node)
    assert (episode["cause"], episode["from_counters"]) == ("neighbour", False)
    assert shares(episode).get("jobs/beside") > 0.5
    assert "jobs/elsewhere" not in shares(episode)
    assert "label jobs/beside `nodetune.io/tier=batch`" in episode["advice"].lower()


def test_the_time_lost_is_what_the_victims_own_clocks_say(node):
    cgroup = node.add_pod("victim", "critical")
    spin_in(node, node.add_pod("beside"), 3)
    recorder = FlightRecorder(Tiers(), lambda pod: pod.tier == "critical", str(node.root))
    program = "import time\nat = time.monotonic()\nwhile time.monotonic() < at + 4: pass\n"
    program += "print(time.monotonic() - at - time.process_time(), flush=True); time.sleep(99)"
    victim, lost_s = node.start(cgroup, program, CPU), 0
    with contextlib.closing(recorder):
        for _ in range(6):
            time.sleep(recorder.due_in_s)
            lost_s += sum(recorder.tick().losses.get("jobs/victim", {}).values())
    assert lost_s == pytest.approx(float(victim.stdout.readline()), rel=0.15)


def test_a_real_time_host_process_is_named_with_its_unit(node, with_perf):
    node.start(node.add_pod("victim", "critical"), WAKES, CPU)
    bursts = "import time\nwhile True:\n at = time.monotonic()\n"
    bursts += " while time.monotonic() < at + 0.04: pass\n time.sleep(0.01)"
    culprit = node.start("system.slice/audio.service", bursts, CPU)
    try:
        os.sched_setscheduler(culprit.pid, os.SCHED_FIFO, os.sched_param(1))
    except PermissionError:
        pytest.skip("real-time threads are not allowed here")
    episode = episode_of(node)
    first = episode["culprits"][0]
    assert (episode["cause"], first["real_time"]) == ("host-process", True)
    assert first["name"] == f"{Path(sys.executable).name} (audio.service)"


def test_processes_that_have_ended_are_named_and_their_arguments_are_not(node, with_perf, tmp_path):
    spin_in(node, node.add_pod("victim", "critical"))
    brief = shutil.copy("/bin/sh", tmp_path / "brief")
    loop = f"while :; do {brief} -c 'n=0; while [ $n -lt 9000 ]; do n=$((n+1)); done' secret; done"
    for _ in range(4):
        node.start("system.slice/cron.service", ["sh", "-c", loop], CPU)
    episode = episode_of(node)
    assert shares(episode).get("brief (cron.service)", 0) > 0.4, episode
    assert "secret" not in str(episode)


@pytest.mark.parametrize("order", [1, -1], ids=["upwards", "downwards"])
def test_an_ended_process_has_its_last_name_whichever_cpu_it_took_it_on(with_perf, order):
    cpus = sorted(os.sched_getaffinity(0))
    first, last = (cpus[0], cpus[-1])[::order]
    with contextlib.closing(SwitchLog(cpus)) as log:
        command = ["taskset", "-c", first, "nice", "taskset", "-c", last, "true"]
        with subprocess.Popen(list(map(str, command))) as process:
            pass
        assert (log.births().name(process.pid), log.births().parent(process.pid)) == (
            "true",
            os.getpid(),
        )


def test_too_many_threads_of_its_own(node):
    spin_in(node, node.add_pod("victim", "critical"), 8)
    assert episode_of(node)["cause"] == "own-threads"


def test_without_perf_events_the_counters_name_the_culprit_and_say_so(node, monkeypatch):
    def refuse(event, cpu):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(perf, "_open", refuse)
    spin_in(node, node.add_pod("victim", "critical"))
    spin_in(node, node.add_pod("beside"), 4)
    found = watch("jobs/victim", 3, str(node.root))
    [episode] = found["episodes"]
    assert (episode["cause"], episode["from_counters"]) == ("neighbour", True)
    assert episode["culprits"][0]["name"] == "jobs/beside"
    assert "Permission denied" in found["notes"][0]
    assert "weaker" in found["notes"][0]


def test_a_watch_sent_in_a_command_finds_no_episode_in_a_sleeping_pod_and_writes_nothing(node):
    sleeper = node.start(node.add_pod("victim", "critical"), ["sleep", "99"])
    wait_until(lambda: "(sleep) S " in Path(f"/proc/{sleeper.pid}/stat").read_text())
    before = {path: path.lstat().st_mtime_ns for path in node.root.rglob("*")}
    command, stdin = bundle.command_and_stdin(watch.bind(None, 2, str(node.root)))
    command = command.replace(bundle.NODE_PYTHON, sys.executable, 1)
    done = subprocess.run(command, shell=True, input=stdin, capture_output=True, text=True)
    found = bundle.answer(watch, done.stdout, done.stderr)
    assert (found["episodes"], found["covered"]) == ([], [found["window"]])
    assert {path: path.lstat().st_mtime_ns for path in node.root.rglob("*")} == before


def test_episodes_outlast_a_kill_and_the_time_after_it_is_not_recorded(node):
    spin_in(node, node.add_pod("victim", "critical"))
    spin_in(node, node.add_pod("beside", "batch"), 4)
    root = str(node.root)
    service = subprocess.Popen([sys.executable, "-c", SERVICE, root])
    try:
        # The service saves its history first, and then writes its status.
        wait_until(lambda: (recall(None, 600, None, root) or {}).get("episodes"))
        wait_until(lambda: RecorderStatus.read(root).lost_s)
    finally:
        service.send_signal(signal.SIGKILL)
        service.wait()
    time.sleep(2)
    found = recall("jobs/victim", 600, None, root)
    assert found["episodes"][0]["pod"] == "jobs/victim"
    assert found["covered"][-1][1] < found["window"][1]
    assert recall("jobs/beside", 600, None, root)["covered"] == []
    assert os.stat(root + paths.HISTORY).st_mode & 0o777 == 0o600
    assert list(RecorderStatus.read(root).lost_s) == ["jobs/victim"]
