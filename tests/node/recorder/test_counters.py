"""Steal, interrupts, stalls and throttling, from a stand-in for the kernel's files."""

import os
import shutil

import pytest

from nodetune.model import paths
from nodetune.model.pod import Pod
from nodetune.model.profile import Tiers
from nodetune.node.recorder import recorder as recorder_module
from nodetune.node.recorder.pod_counters import PodCounters
from nodetune.node.recorder.recorder import FlightRecorder
from nodetune.node.tiers.agent.status_file import AgentStatus
from nodetune.node.tiers.tier_mode import Mode

UIDS = {"trainer": "1" * 32, "loader": "2" * 32}
AVERAGES = "avg10=0.00 avg60=0.00 avg300=0.00"
PRESSURE = f"some {AVERAGES} total={{}}\nfull {AVERAGES} total={{}}\n"


class StandInKernel:
    """The trainer computes on CPU 1, as far as these files say."""

    def __init__(self, root, monkeypatch):
        self.root, self.now_s = root, 1000
        monkeypatch.setattr(recorder_module.time, "monotonic", lambda: self.now_s)
        monkeypatch.setattr(recorder_module.time, "time", lambda: self.now_s)
        monkeypatch.setattr(PodCounters, "_read_threads", lambda *_, **__: {7: (1, 0)})
        monkeypatch.setattr(PodCounters, "locate", lambda self, reading: {1: reading.ran_s})
        pods = [Pod(uid, "jobs", name, f"kubepods/pod{uid}", {}) for name, uid in UIDS.items()]
        status = AgentStatus(True, [*zip(pods, ("critical", "normal"), strict=True)], Mode("", ""))
        self.write(paths.AGENT_STATUS, status.dump())
        self.write("/run/systemd/units/file", "")
        os.symlink("1", f"{root}{paths.invocation_link(paths.AGENT_UNIT)}")
        self.write("/proc/irq/2/effective_affinity_list", "1\n")
        self.write("/sys/kernel/irq/2/actions", "mlx5_comp7\n")
        self.set(0)

    def write(self, path, text):
        (self.root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path[1:]).write_text(text)

    def set(self, n, used=1.0, memory=0, io=0, limit_hits=0, on_cpu=1, softirq=0, steal=0, irqs=0):
        """Writes the totals after `n` seconds at these rates."""
        folder, us = f"/sys/fs/cgroup/kubepods/pod{UIDS['trainer']}", n * 1_000_000
        self.write(f"{folder}/cpu.stat", f"usage_usec {round(used * us)}\n")
        for name, share in (("cpu", 0), ("memory", memory), ("io", io)):
            self.write(f"{folder}/{name}.pressure", PRESSURE.format(*[round(share * us)] * 2))
        self.write(f"{folder}/memory.events", f"low 0\nhigh 0\nmax {limit_hits * n}\noom 0\n")
        other = f"/sys/fs/cgroup/kubepods/pod{UIDS['loader']}"
        self.write(f"{other}/memory.current", "9000000000\n")
        self.write(f"{other}/io.stat", f"259:0 rbytes={900 * n} wbytes=0 rios={n} wios=0\n")
        figures = {on_cpu: f"0 0 0 0 0 0 {round(100 * softirq * n)} {round(100 * steal * n)} 0 0"}
        cpus = "".join(f"cpu{cpu} {figures.get(cpu, '0 ' * 10)}\n" for cpu in range(2))
        self.write(
            "/proc/stat", f"cpu  {'0 ' * 10}\n{cpus}intr {irqs * n} 0 0 {irqs * n}\nctxt 1\n"
        )

    def recorder(self):
        return FlightRecorder(Tiers(), lambda pod: pod.tier == "critical", str(self.root))

    def losses(self, **rates):
        recorder = self.recorder()
        for n in (1, 2):
            self.now_s += 1
            self.set(n, **rates)
            found = recorder.tick().losses.get("jobs/trainer", {})
        recorder.close()
        return {(c.cause, c.name): round(seconds, 2) for c, seconds in found.items()}


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    return StandInKernel(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("rates", "losses"),
    [
        ({"steal": 0.3, "used": 0.7}, {("steal", "the hypervisor"): 0.3}),
        ({"softirq": 0.4, "irqs": 50_000}, {("interrupts", "IRQ 2 (mlx5_comp7)"): 0.4}),
        ({"softirq": 0.4}, {("interrupts", "softirqs on CPU 1"): 0.4}),
        ({"softirq": 0.9, "steal": 0.1, "on_cpu": 0}, {}),
        ({"memory": 0.3, "io": 0.2, "limit_hits": 5}, {("memory", "jobs/trainer"): 0.3}),
        ({"memory": 0.3}, {("memory", "jobs/loader"): 0.3}),
        ({"io": 0.6, "used": 0.4}, {("io", "jobs/loader"): 0.6}),
    ],
    ids=["steal", "a NIC", "softirqs", "another CPU", "own memory", "the node's memory", "a disk"],
)
def test_the_counters_name_the_cause(kernel, rates, losses):
    assert kernel.losses(**rates) == losses


def test_the_time_of_a_frozen_recorder_is_not_covered(kernel):
    recorder = kernel.recorder()
    kernel.now_s += 600
    tick = recorder.tick()
    assert (tick.start_s, tick.end_s) == (kernel.now_s, kernel.now_s)


def test_a_pod_that_ends_between_readings_loses_nothing(kernel):
    recorder = kernel.recorder()
    shutil.rmtree(kernel.root / "sys/fs/cgroup/kubepods")
    kernel.now_s += 1
    assert recorder.tick().losses == {}


def test_a_kernel_without_pressure_says_what_is_not_seen(kernel):
    for path in kernel.root.rglob("*.pressure"):
        path.unlink()
    assert "psi=1" in kernel.recorder().limitations[-1]


def test_a_busy_cpu_that_does_no_harm_is_not_looked_at_each_second_until_it_gets_worse(
    kernel, monkeypatch
):
    looks = []
    monkeypatch.setattr(PodCounters, "locate", lambda *_: looks.append(kernel.now_s) or {1: 1})
    recorder = kernel.recorder()
    for n in range(1, 11):
        kernel.now_s += 1
        kernel.set(n, irqs=1000, softirq=0.05 * (n == 10))
        tick = recorder.tick()
    assert (looks, list(tick.losses)) == ([1001, 1010], ["jobs/trainer"])
