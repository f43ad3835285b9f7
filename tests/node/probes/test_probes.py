import json
import os

import pytest

from nodetune.model.errors import NodetuneError
from nodetune.node import wire
from nodetune.node.kubelet import cpu_checkpoint
from nodetune.node.pods.cgroups import Cgroups
from nodetune.node.probes import counters, jitter, loops, threads
from nodetune.node.probes.histogram import Histogram
from nodetune.node.probes.results import JitterRun
from nodetune.node.probes.threads import Thread
from nodetune.node.probes.workers import Job


def test_a_histogram_is_close_in_bounded_memory():
    histogram = Histogram()
    for micros in range(1, 100_001):
        histogram.add(1000 * micros)
    summary = histogram.summary()
    assert summary["p99_us"] == pytest.approx(99_000, rel=0.02)
    assert (summary["max_us"], len(summary["buckets"]) < 1000) == (100_000, True)


def test_interrupts_are_counted_by_cpu_id_and_not_by_column():
    table = "  CPU0  CPU8\n 43:  {}  {}  PCI-MSIX 1-edge virtio0-input.0\n"
    table += "LOC:  5  {}  Local timer\nERR: 0\n"
    grown = counters._growth(table.format(1, 1, 1), table.format(1, 413, 3), [8])
    assert grown == [("43", "virtio0-input.0", {8: 412}), ("LOC", "timer", {8: 2})]


def test_the_probe_names_the_task_that_took_its_cpu():
    cpu = max(os.sched_getaffinity(0))
    [gaps], counts = jitter.measure(
        loops.busy_gaps, [cpu], [Job(loops.noise, cpu)], 0.3, count=True
    )
    assert "nodetune-noise" in [task["name"] for task in counts[cpu]["tasks"]]
    assert gaps["samples"] > 0
    run = {"cpu": cpu, "role": "isolated", "condition": "idle", "gaps": gaps, "timer": None}
    sent = json.loads(json.dumps({**run, **counts[cpu]}))
    assert wire.decode(JitterRun, sent) == sent


@pytest.mark.parametrize("text", ["{", "{}", "[]", '{"policyName": "static", "entries": {"a": 1}}'])
def test_a_damaged_checkpoint_does_not_mean_that_tenants_hold_no_cpu(tmp_path, text):
    (tmp_path / "state").write_text(text)
    with pytest.raises(NodetuneError, match="is damaged"):
        cpu_checkpoint.held_by_pods(str(tmp_path / "state"))


@pytest.mark.parametrize(("owner", "by_pods"), [("pod", 37), ("unconfined", 37), ("host", 0)])
def test_preemptions_by_a_task_that_has_moved_on_count_only_if_it_may_use_the_cpu(
    monkeypatch, owner, by_pods
):
    monkeypatch.setattr(Thread, "owner", property(lambda thread: thread.name))
    ran = {-1: ("probe", 6, 40), -2: ("kernel", 6, 3), -3: (owner, 7, 90)}
    after = {
        pid: Thread(pid, name, "R", cpu, False, False, 1, times)
        for pid, (name, cpu, times) in ran.items()
    }
    [row] = counters.sharing({}, after, {6: -1}).values()
    assert ([task["name"] for task in row["tasks"]], row["preemptions_by_pods"]) == (
        ["kernel"],
        by_pods,
    )


def test_a_process_whose_stat_cannot_be_read_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_STUCK_S", 0.2)
    os.mkfifo(tmp_path / "stat")
    found = threads.read_past_the_stuck(["/proc/1", str(tmp_path), f"/proc/{os.getpid()}"])
    assert [stat.pid for stat, _ in found] == [1, os.getpid()]
    (tmp_path / "stat").write_text("")


def test_the_jitter_probe_does_not_guess_which_cpus_the_tenants_hold(tmp_path, monkeypatch):
    (tmp_path / "kubepods" / f"pod{'a' * 32}").mkdir(parents=True)
    monkeypatch.setattr(jitter, "Cgroups", lambda: Cgroups(str(tmp_path)))
    with pytest.raises(NodetuneError, match=r"cannot read .*cpu_manager_state"):
        jitter.probe("0", "1", str(tmp_path / "cpu_manager_state"))
