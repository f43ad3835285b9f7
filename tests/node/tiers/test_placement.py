"""Real processes with real affinities, listed in a folder that stands in for the cgroup tree."""

import json
import os
import subprocess

import pytest

from nodetune.node.probes import placement

CPUS = sorted(os.sched_getaffinity(0))
CHECKPOINT = "/cpu_manager_state"
HOLDER, OTHER = "a" * 32, "b" * 32


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a pod's container on one CPU, with containerd's record of it."""
    monkeypatch.setattr(placement, "_RECONCILE_PATIENCE_S", 0.05)
    monkeypatch.setattr(placement, "_POLL_S", 0.01)
    state = {"policyName": "static", "entries": {HOLDER: {"main": str(CPUS[-1])}}}
    (tmp_path / CHECKPOINT[1:]).write_text(json.dumps(state))
    processes = []

    def start_one(uid, name, cpu, kind="container"):
        processes.append(subprocess.Popen(["sleep", "60"]))
        os.sched_setaffinity(processes[-1].pid, [cpu])
        cgroup = tmp_path / f"sys/fs/cgroup/kubepods/pod{uid}/{name}"
        cgroup.mkdir(parents=True)
        (cgroup / "cgroup.threads").write_text(f"{processes[-1].pid}\n")
        names = {"sandbox-namespace": "ml", "sandbox-name": name, "container-name": "main"}
        annotations = {f"io.kubernetes.cri.{k}": v for k, v in names.items()}
        annotations["io.kubernetes.cri.container-type"] = kind
        spec = {"linux": {"cgroupsPath": f"/kubepods/pod{uid}/{name}"}, "annotations": annotations}
        if kind:
            bundle = tmp_path / f"run/containerd/io.containerd.runtime.v2.task/k8s.io/{name}"
            bundle.mkdir(parents=True)
            (bundle / "config.json").write_text(json.dumps(spec))
        return processes[-1].pid

    yield start_one
    for process in processes:
        process.kill()
        process.wait()


def overlaps(root):
    return placement.exclusive_overlaps(CHECKPOINT, str(root))


def test_a_pod_on_anothers_exclusive_cpu_is_named(start, tmp_path):
    start(HOLDER, "trainer", CPUS[-1])
    start(OTHER, "pause", CPUS[-1], "sandbox")
    assert overlaps(tmp_path) == []
    start(OTHER, "web", CPUS[-1])
    assert overlaps(tmp_path) == [
        {"name": "ml/web/main", "holder": "ml/trainer", "cpus": str(CPUS[-1])}
    ]


def test_a_container_that_containerd_does_not_know_is_named_by_its_cgroup(start, tmp_path):
    start(HOLDER, "trainer", CPUS[-1])
    start(OTHER, "web", CPUS[-1], kind="")
    assert [found["name"] for found in overlaps(tmp_path)] == [f"kubepods/pod{OTHER}/web"]


def test_the_cpus_of_a_pod_that_has_ended_are_not_exclusive(start, tmp_path):
    start(OTHER, "web", CPUS[-1])
    assert overlaps(tmp_path) == []


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_an_overlap_that_the_cpu_manager_ends_is_no_fault(start, tmp_path, monkeypatch):
    start(HOLDER, "trainer", CPUS[-1])
    web = start(OTHER, "web", CPUS[-1])
    monkeypatch.setattr(placement, "_RECONCILE_PATIENCE_S", 60)
    monkeypatch.setattr(placement.time, "sleep", lambda _: os.sched_setaffinity(web, CPUS[:1]))
    assert overlaps(tmp_path) == []


@pytest.mark.parametrize("text", ["", "{}", "[]", '{"policyName": "static", "entries": {"a": 1}}'])
def test_a_checkpoint_that_cannot_be_read_gives_no_reading(tmp_path, text):
    (tmp_path / CHECKPOINT[1:]).write_text(text)
    assert overlaps(tmp_path) is None


def test_the_ancestors_are_the_cgroups_above_pods(tmp_path):
    for cgroup in (f"kubepods/burstable/pod{OTHER}", f"kubepods/pod{HOLDER}", "system.slice"):
        (tmp_path / "sys/fs/cgroup" / cgroup).mkdir(parents=True)
    assert list(placement.ancestors(str(tmp_path))) == ["/", "/kubepods", "/kubepods/burstable"]
