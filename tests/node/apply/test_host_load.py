"""Preflight refuses a split that the host's own load would fill by over half."""

import os
import re

import pytest

from nodetune.node.linux import host_load
from nodetune.node.linux.tree import Folder
from nodetune.node.snapshots import preflight_facts

CGROUPS = "/sys/fs/cgroup"
WEKA, IRQS, LUSTRE = "system.slice/weka-agent.service", "irq", "ptlrpcd_00_00"
TICKS = os.sysconf("SC_CLK_TCK")


class StandInKernel:
    """Keeps the counters of proc(5) and cgroup-v2.rst, on a clock that only sleeping moves."""

    def __init__(self, node, load, uptime_s=60, load_before=None):
        self.node, self.load, self.uptime_s, self.slept_s = node, load, uptime_s, 0
        self.used_s = {name: cpus * uptime_s for name, cpus in (load_before or {}).items()}
        node.write("/proc/self/cgroup", "0::/system.slice/ssh.service\n")
        self.sleep(0)

    def sleep(self, seconds):
        self.slept_s += seconds
        for name, cpus in self.load(self.slept_s).items():
            self.used_s[name] = self.used_s.get(name, 0) + cpus * seconds
        self.node.write("/proc/uptime", f"{self.uptime_s + self.slept_s} 0.0\n")
        threads = []
        for pid, (name, used_s) in enumerate(self.used_s.items(), 100):
            ticks = round(used_s * TICKS)
            if name == IRQS:
                self.node.write("/proc/stat", f"cpu  9 9 9 9 9 0 {ticks} 9 0 0\n")
            elif "." in name:
                self.node.write(f"{CGROUPS}/{name}/cpu.stat", f"usage_usec {used_s * 1e6:.0f}\n")
            else:
                threads.append(f"{pid}\n")
                line = f"{pid} ({name}) S 2 0 0 0 -1 2129984 0 0 0 0 0 {ticks} 0 0 20 0 1\n"
                self.node.write(f"/proc/{pid}/stat", line)
        self.node.write(f"{CGROUPS}/cgroup.procs", "".join(threads))


@pytest.fixture
def measure(node, monkeypatch):
    monkeypatch.setattr(host_load, "starting_units", lambda: {"cloud-final.service"})

    def measure(load, **history):
        kernel = StandInKernel(node, load if callable(load) else lambda now: load, **history)
        meter = host_load.Meter(Folder(str(node.root)), kernel.sleep, lambda: kernel.slept_s)
        node.facts["host_load"] = preflight_facts.load_of_host(node.platform().snapshot, meter)
        return kernel.slept_s

    return measure


def test_a_split_too_small_for_a_storage_client_is_refused_with_the_cores_that_fit(node, measure):
    measure({WEKA: 0.8, IRQS: 0.4, LUSTRE: 0.3})
    problem = node.problems()
    assert "1.5 CPUs now (weka-agent.service 0.8, interrupts 0.4, kernel threads 0.3)" in problem
    assert re.findall(r"cpus.housekeeping_cores = (\d)", problem) == ["2"]
    assert node.problems(cpus={"housekeeping_cores": 2}) == ""
    assert node.problems(host={"unconfined_units": ["weka-agent"]}) == ""
    assert node.problems(cpus={"partition": False}) == ""


def test_a_client_that_is_idle_now_is_judged_by_its_average(node, measure):
    measure({}, uptime_s=86400, load_before={"system.slice/mnt-s3.mount": 1.2})
    assert "1.2 CPUs on average since boot (mnt-s3.mount 1.2)" in node.problems()


def test_a_load_that_no_split_fits_is_told_not_to_partition(node, measure):
    measure({WEKA: 4})
    assert "set cpus.partition = false" in node.problems()


def test_work_and_nodetune_itself_are_no_host_load_and_cost_no_waiting(node, measure):
    others = [
        "kubepods.slice/kubepods-pod1.slice/cri-containerd-1.scope",
        "system.slice/docker-1.scope",
        "system.slice/slurmstepd.scope",
        "system.slice/ssh.service",
        "system.slice/nodetune-recorder.service",
        "unconfined.slice/loader.service",
        "user.slice/user-0.slice/user@0.service",
        "kworker/3:1-events",
    ]
    load = dict.fromkeys(others, 3) | {WEKA: 0.3}
    assert measure(load, uptime_s=86400, load_before=load) < 0.2
    assert node.problems() == ""


def test_a_node_that_has_just_booted_is_not_refused_for_its_start(node, measure):
    units = ("containerd", "kubelet", "cloud-final")
    starting = {f"system.slice/{name}.service": 3 for name in units}
    measure(starting, load_before=starting | {LUSTRE: 3})
    assert node.problems() == ""


def test_a_burst_is_not_taken_for_the_hosts_load(node, measure):
    measure(lambda now: {WEKA: 4 if now < 2.5 else 0})
    assert node.problems() == ""


def test_a_tuned_node_is_refused_only_a_smaller_split(node, measure):
    node.apply(cpus={"housekeeping_cores": 2})
    assert measure({WEKA: 3}, uptime_s=86400, load_before={WEKA: 2.5}) == 0
    assert node.problems(cpus={"housekeeping_cores": 2}) == ""
    assert "cpus.housekeeping_cores = 3" in node.problems(cpus={"housekeeping_cores": 1})
