"""The recorder's service on a stand-in for the kernel's files, with a clock that the tests move."""

import errno
import json
import os
import time
import uuid

import pytest

from nodetune.model import paths
from nodetune.model.pod import Pod
from nodetune.model.profile import Profile, Tiers
from nodetune.node.linux import files
from nodetune.node.metrics.recorder_status import RecorderStatus
from nodetune.node.recorder import perf
from nodetune.node.recorder.attribution import text
from nodetune.node.recorder.interrupt_timer import InterruptTimer
from nodetune.node.recorder.owners import Owners
from nodetune.node.recorder.pod_list import PodList
from nodetune.node.recorder.recall import recall
from nodetune.node.recorder.service import RecorderService
from nodetune.node.tiers.agent.status_file import AgentStatus
from nodetune.node.tiers.tier_mode import Mode

PRESSURE = "some avg10=0.00 avg60=0.00 avg300=0.00 total={}\nfull avg10=0.00 total=0\n"


class StandInCgroups:
    """Each pod uses and waits for a steady number of CPUs. Perf events are refused."""

    def __init__(self, root, monkeypatch):
        self.root, self.now_s, self.clock_ahead_s = root, 1000.0, 1_800_000_000
        self.pods, self.rates, self.totals, self.originals = {}, {}, {}, {}
        self.reads, self.openings, self.service = [], 0, None
        monkeypatch.setattr(time, "monotonic", lambda: self.now_s)
        monkeypatch.setattr(time, "time", lambda: self.now_s + self.clock_ahead_s)
        monkeypatch.setattr(perf, "_open", self._refuse)
        monkeypatch.setattr(files, "sync", lambda path: None)
        read_line = files.read_line
        monkeypatch.setattr(files, "read_line", lambda p: self.reads.append(p) or read_line(p))
        for path in (paths.HISTORY, paths.RECORDER_STATUS, "/run/systemd/units/file"):
            os.makedirs(os.path.dirname(f"{root}{path}"))
        os.symlink("1", f"{root}{paths.invocation_link(paths.AGENT_UNIT)}")

    def _refuse(self, event, cpu):
        self.openings += 1
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    def write(self, path, content):
        (self.root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path[1:]).write_text(content)

    def add(self, name, tier, uses=0.0, waits=0.0, qos="burstable/", static=False):
        uid = uuid.uuid4().hex if static else str(uuid.uuid4())
        self.pods[name] = Pod(uid, "jobs", name, f"kubepods/{qos}pod{uid}", {}, static), tier
        self.totals[name] = 0, 0
        self.set(name, "cpu.stat", "usage_usec 0\n")
        self.set(name, "cpu.pressure", PRESSURE.format(0))
        if uses or waits:
            self.rates[name] = uses, waits

    def set(self, name, file, content):
        self.write(f"/sys/fs/cgroup/{self.pods[name][0].cgroup}/{file}", content)

    def weigh(self, name, kubelets, live):
        self.set(name, "cpu.weight", f"{live}\n")
        if live != kubelets:
            self.originals[self.pods[name][0].cgroup] = [kubelets, False, [live]]
            self.write(paths.AGENT_ORIGINALS, json.dumps({"version": 1, "cgroups": self.originals}))

    def start(self):
        status = AgentStatus(True, list(self.pods.values()), Mode("raise", ""))
        self.write(paths.AGENT_STATUS, status.dump())
        self.service = RecorderService(Profile(), str(self.root))

    def run(self, seconds):
        """Records for that long, and saves."""
        if not self.service:
            self.start()
        until_s = self.now_s + seconds
        while self.now_s + (step_s := self.service.recorder.due_in_s) <= until_s:
            self.now_s += step_s
            for name, rates in self.rates.items():
                both = zip(self.totals[name], rates, strict=True)
                used, waited = self.totals[name] = [n + round(r * step_s * 1e6) for n, r in both]
                self.set(name, "cpu.stat", f"usage_usec {used}\n")
                self.set(name, "cpu.pressure", PRESSURE.format(waited))
            self.service.record()
        self.service.save()

    def why(self, pod=None):
        return recall(pod and f"jobs/{pod}", 3600, time.time(), str(self.root))

    def readings_of(self, name):
        folder = self.pods[name][0].cgroup
        return sum(path.endswith(f"{folder}/cpu.pressure") for path in self.reads)


@pytest.fixture
def node(tmp_path, monkeypatch):
    return StandInCgroups(tmp_path, monkeypatch)


@pytest.mark.parametrize("tier", ["critical", "system", "normal"])
def test_every_pod_that_is_not_batch_has_a_history(node, tier):
    node.add("victim", tier, uses=0.1, waits=0.9)
    node.add("filler", "batch", uses=1, waits=0.5)
    node.run(10)
    [episode] = node.why()["episodes"]
    assert (episode["pod"], episode["lost_s"]) == ("jobs/victim", 9)
    assert episode["culprits"][0]["name"] == "jobs/filler"
    assert (len(node.why("victim")["covered"]), node.why("filler")["covered"]) == (1, [])


def test_only_critical_pods_count_in_the_metric_that_alerts(node):
    node.add("trainer", "critical", uses=0.5, waits=0.5)
    node.add("web", "normal", uses=0.5, waits=0.5)
    node.run(3)
    assert list(RecorderStatus.read(str(node.root)).lost_s) == ["jobs/trainer"]


@pytest.mark.parametrize(
    ("web", "trainer", "cause"),
    [
        ((39, 4), (39, 39), "tiers"),
        ((39, 900), (39, 10000), "tiers"),
        ((39, 39), (39, 39), "neighbour"),
        ((1, 129), (78, 10000), "neighbour"),
    ],
    ids=["lowered", "raised less", "left alone", "raised alike"],
)
def test_tiers_are_the_cause_where_they_favoured_the_culprit(node, web, trainer, cause):
    node.add("web", "normal", uses=0.1, waits=0.9)
    node.add("trainer", "critical", uses=1)
    node.weigh("web", *web)
    node.weigh("trainer", *trainer)
    node.run(10)
    [episode] = node.why("web")["episodes"]
    assert (episode["cause"], episode["culprits"][0]["name"]) == (cause, "jobs/trainer")
    assert "`resources.requests.cpu`" in episode["advice"]


def crowd(node):
    node.add("trainer", "critical", uses=1)
    node.add("web", "normal", uses=0.1, waits=0.9)
    for number in range(150):
        node.add(f"idle-{number}", "normal")


def test_a_crowd_of_other_pods_is_read_less_often_and_critical_pods_are_not(node):
    crowd(node)
    node.run(40)
    assert (node.readings_of("trainer") > 40, node.readings_of("idle-0") < 9) == (True, True)
    found = node.why()
    [episode], [(start, end)] = found["episodes"], found["covered"]
    # The time since the other pods' last reading is not known to be quiet.
    assert (episode["start"], episode["end"]) == (start, end)
    assert episode["lost_s"] == pytest.approx(
        0.9 * (text.seconds(end) - text.seconds(start)), abs=1
    )
    assert episode["culprits"][0]["share"] > 0.9
    assert node.why("web")["covered"] == found["covered"]


def test_a_limit_that_bites_a_new_container_is_named_at_once(node):
    node.add("web", "normal", uses=0.1, waits=0.9)
    node.start()
    node.set("web", "main/cpu.max", "10000 100000\n")
    node.set("web", "main/cpu.stat", "throttled_usec 900000\n")
    node.run(1)
    assert [episode["cause"] for episode in node.why()["episodes"]] == ["own-limit"]


@pytest.mark.parametrize(
    ("qos", "quota", "is_advised"),
    [("burstable/", 200000, True), ("", 150000, True), ("", 200000, False), ("", "max", False)],
)
def test_whole_cpus_are_advised_only_to_a_pod_without_them(node, qos, quota, is_advised):
    node.add("trainer", "critical", uses=0.1, waits=0.9, qos=qos)
    node.set("trainer", "cpu.max", f"{quota} 100000\n")
    node.run(3)
    [episode] = node.why()["episodes"]
    assert ("whole CPUs" in episode["advice"]) == is_advised


def test_the_probes_pods_are_no_victims_and_are_blamed_as_verify(node):
    node.add("nodetune-probe-critical-gpu-1", "critical", uses=0.5, waits=0.5, static=True)
    node.add("nodetune-probe-control-gpu-1", "normal", uses=0.5, waits=0.5, static=True)
    node.add("nodetune-probe-of-a-tenant", "critical", waits=0.9)
    node.run(10)
    [episode] = node.why()["episodes"]
    assert episode["pod"] == "jobs/nodetune-probe-of-a-tenant"
    assert [culprit["name"] for culprit in episode["culprits"]] == ["nodetune verify"]
    assert "label" not in episode["advice"].lower()


def test_the_probes_own_unit_is_blamed_as_verify(node):
    node.add("trainer", "critical")
    node.start()
    [victim], owners = node.service.recorder.pods, Owners(PodList(Tiers()), None)
    assert owners.of_cgroup(f"/{paths.PROBE_UNIT}", victim, "python3").name == "nodetune verify"


def test_interrupts_are_timed_after_an_opening_that_failed(node):
    for name in ("irq_handler_entry", "softirq_entry", "irq_handler_exit", "softirq_exit"):
        node.write(f"/sys/kernel/tracing/events/irq/{name}/id", "1\n")
    timer = InterruptTimer(str(node.root))
    for node.now_s in (1000, 1000.5, 1002):
        timer.follow([1])
    assert node.openings == 2


def test_perf_events_are_tried_again_ever_less_often_until_they_open(node, monkeypatch):
    class StandInRing:
        def __init__(self, *_):
            pass

    node.add("trainer", "critical")
    node.run(100)
    assert 3 < node.openings < 10
    assert "perf events" in node.why()["notes"][0]
    monkeypatch.setattr(perf, "Ring", StandInRing)
    node.run(100)
    assert node.why()["notes"] == []


def test_a_clock_that_is_ahead_for_a_while_deletes_nothing(node):
    node.add("trainer", "critical", uses=0.1, waits=0.9)
    node.run(10)
    before = node.why()
    node.clock_ahead_s += 400 * 86400
    node.run(2)
    node.clock_ahead_s -= 400 * 86400
    after = node.why()
    assert before["episodes"]
    assert (after["episodes"], after["covered"]) == (before["episodes"], before["covered"])
