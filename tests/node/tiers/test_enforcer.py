"""The enforcer, on cgroup files that behave as the kernel's do."""

import contextlib
import errno
import signal
import uuid
from pathlib import Path

import pytest

from nodetune.model.pod import Pod
from nodetune.model.profile import Tiers
from nodetune.model.tiers import LOWER, LOWER_NO_IDLE, RAISE, Setting
from nodetune.node.linux import files
from nodetune.node.pods.cgroups import Cgroups
from nodetune.node.tiers.agent.enforcer import Enforcer
from nodetune.node.tiers.agent.originals import Originals
from nodetune.node.tiers.agent.systemd import UnitWeights


class StandInKernel:
    """After sched_group_set_idle and sched_group_set_shares in kernel/sched/fair.c."""

    def __init__(self, root):
        self.root, self.cgroups = root, Cgroups(str(root))
        self.put("sys/devices/system/cpu/online", "0-63")
        self.weights = {}  # every weight that each cgroup has had

    def put(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def write(self, path, value):
        folder = Path(path).parent
        idle = (folder / "cpu.idle").read_text() == "1"
        if path.endswith("cpu.weight"):
            if idle:
                open(path, "ab").close()
                raise OSError(errno.EINVAL, "Invalid argument")
        elif idle == (value == "1"):
            return
        else:
            (folder / "cpu.idle").write_text(value)
            value = "100" if idle else "1"
        # Renamed into place, since the kernel's own change of a weight opens no file.
        (folder / "new").write_text(value)
        (folder / "new").replace(folder / "cpu.weight")
        self.weights[folder.name].append(int(value))

    def make_pod(self, weight, tier):
        uid = str(uuid.uuid4())
        pod = Pod(uid, "default", tier, f"kubepods/burstable/pod{uid}", {Tiers().label: tier})
        folder = Path(self.cgroups.root, pod.cgroup)
        folder.mkdir(parents=True)
        (folder / "cpu.weight").write_text(str(weight))
        (folder / "cpu.idle").write_text("0")
        self.weights[folder.name] = [weight]
        return pod

    def resize(self, pod, weight):
        """Write the weight as the kubelet does, and return whether it was taken."""
        with contextlib.suppress(OSError):
            self.write(f"{self.cgroups.root}/{pod.cgroup}/cpu.weight", str(weight))
            return True
        return False


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    kernel = StandInKernel(tmp_path)
    monkeypatch.setattr(files, "write_setting", kernel.write)
    return kernel


def originals_of(kernel):
    return Originals(f"{kernel.cgroups.root}/originals.json")


def enforcer_of(kernel, mode):
    cgroups = kernel.cgroups
    return Enforcer(
        Tiers(), cgroups, originals_of(kernel), UnitWeights(cgroups), mode, cgroups.root
    )


def use_cpus(kernel, enforcer, pod, cpus):
    for now in range(1, 5):
        kernel.put(f"{pod.cgroup}/cpu.stat", f"usage_usec {now * cpus * 10**6}")
        enforcer.follow_demand(now)


def beside_a_critical_pod(kernel, tier, mode=RAISE):
    pods = [kernel.make_pod(80, "critical"), kernel.make_pod(40, tier)]
    enforcer = enforcer_of(kernel, mode)
    enforcer.synchronized(pods)
    return enforcer, *pods


@pytest.mark.parametrize("mode", [LOWER, LOWER_NO_IDLE])
def test_no_weight_is_ever_above_the_kubelets_through_starts_and_a_restart(kernel, mode):
    enforcer, started = enforcer_of(kernel, mode), []
    for weight, tier in [
        (4, "batch"),
        (40, "normal"),
        (8, "critical"),
        (9, "normal"),
        (1, "batch"),
    ]:
        started.append(kernel.make_pod(weight, tier))
        enforcer.pod_changed(started[-1])
        enforcer.settle()
    use_cpus(kernel, enforcer, started[1], 60)
    enforcer_of(kernel, mode).synchronized(started)
    assert any(min(weights) < weights[0] for weights in kernel.weights.values())
    assert all(max(weights) == weights[0] for weights in kernel.weights.values())


def test_a_lowered_pod_that_is_resized_never_gets_its_old_weight_back(kernel):
    enforcer, _, normal = beside_a_critical_pod(kernel, "normal", LOWER)
    use_cpus(kernel, enforcer, normal, 60)
    assert kernel.resize(normal, 20)
    use_cpus(kernel, enforcer, normal, 0)
    assert kernel.weights[f"pod{normal.uid}"] == [40, 2, 20]


def test_no_pod_is_lowered_while_no_critical_pod_waits(kernel):
    enforcer, critical, normal = beside_a_critical_pod(kernel, "normal", LOWER)
    kernel.put(f"{critical.cgroup}/cpu.pressure", "some avg10=0.00 total=500\n")
    for now in range(0, 100, 10):
        kernel.put(f"{normal.cgroup}/cpu.stat", f"usage_usec {now * 60 * 10**6}")
        enforcer.follow_demand(now)
    assert kernel.cgroups.read(normal.cgroup) == Setting(40)


@pytest.mark.parametrize(
    ("pids", "pending", "setting"),
    [
        ("77\t9", signal.SIGKILL, Setting(5000)),
        ("77\t1", signal.SIGTERM, Setting(5000)),
        ("77\t9", signal.SIGTERM, Setting(1, idle=True)),
        ("77\t1", signal.SIGCHLD, Setting(1, idle=True)),
    ],
)
def test_a_batch_pod_that_is_being_stopped_gets_the_cpu_to_end(kernel, pids, pending, setting):
    enforcer, _, batch = beside_a_critical_pod(kernel, "batch")
    kernel.put(f"{batch.cgroup}/main/cgroup.procs", "77\n")
    kernel.put("proc/77/status", f"Name:\tsh\nNSpid:\t{pids}\nShdPnd:\t{1 << pending - 1:016x}\n")
    enforcer.follow_demand(1)
    assert kernel.cgroups.read(batch.cgroup) == setting
    kernel.put(f"{batch.cgroup}/main/cgroup.procs", "")
    enforcer.follow_demand(40)
    live = kernel.cgroups.read(batch.cgroup)
    assert (live.idle, originals_of(kernel).of(batch.cgroup, live)) == (True, Setting(40))


def test_a_starved_batch_thread_gets_a_turn_and_then_yields_again(kernel):
    enforcer, _, batch = beside_a_critical_pod(kernel, "batch")
    kernel.put(f"{batch.cgroup}/main/cgroup.threads", "77\n78\n")
    for thread, state in ((77, "R"), (78, "S")):
        kernel.put(f"proc/{thread}/status", f"Name:\tsh\nState:\t{state}\n")
    seen = []
    for now, ran_ns in ((0, 500), (15, 500), (30, 900)):
        kernel.put("proc/77/schedstat", f"{ran_ns} 0 0\n")
        enforcer.follow_demand(now)
        seen.append(kernel.cgroups.read(batch.cgroup).in_force)
    assert seen == [0.3, 10, 0.3]


def test_an_idle_pod_can_be_resized_at_the_kubelets_next_try(kernel):
    batch = kernel.make_pod(20, "batch")
    enforcer = enforcer_of(kernel, RAISE)
    enforcer.synchronized([batch])
    enforcer.allow_resizes(0)
    for now in (1, 12):
        assert not kernel.resize(batch, 79)
        enforcer.allow_resizes(now)
    assert kernel.cgroups.read(batch.cgroup) == Setting(1)
    assert kernel.resize(batch, 79)
    enforcer.allow_resizes(24)
    live = kernel.cgroups.read(batch.cgroup)
    assert (live.idle, originals_of(kernel).of(batch.cgroup, live)) == (True, Setting(79))


@pytest.mark.parametrize(("writes_at", "until"), [((1,), 2), ((1, 2), 3), ((1, 12), 200)])
def test_a_batch_pod_ends_up_idle_when_the_writes_were_no_resize(kernel, writes_at, until):
    batch = kernel.make_pod(20, "batch")
    enforcer = enforcer_of(kernel, RAISE)
    enforcer.synchronized([batch])
    enforcer.allow_resizes(0)
    for now in writes_at:
        kernel.resize(batch, 20)
        enforcer.allow_resizes(now)
    enforcer.allow_resizes(until)
    live = kernel.cgroups.read(batch.cgroup)
    assert (live.idle, originals_of(kernel).of(batch.cgroup, live)) == (True, Setting(20))
