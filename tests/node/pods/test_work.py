"""What counts as a node's work, and which changes wait for it."""

import pytest

from nodetune.node.apply import reboot
from nodetune.node.linux import commands
from tests.stand_ins import checkpoints, gpu_operator

ID = "3f4e8a1b9c0d" + "7" * 52
CGROUPS = "/sys/fs/cgroup"
LIVE_SETTINGS = (
    "/proc/irq/24/smp_affinity_list",
    "/proc/irq/default_smp_affinity",
    "/sys/devices/virtual/workqueue/cpumask",
    "/etc/default/irqbalance",
    f"{CGROUPS}/system.slice/cpuset.cpus.effective",
)


def populate(node, cgroup, populated=1):
    node.write(f"{CGROUPS}/{cgroup}/cgroup.events", f"populated {populated}\nfrozen 0\n")


def compute(node, cgroup="/user.slice/user-1000.slice/session-3.scope", name="python3"):
    node.write("/sys/module/nvidia_uvm/refcnt", "2\n")
    node.write("/proc/812/comm", f"{name}\n")
    node.write("/proc/812/cgroup", f"0::{cgroup}\n")
    node.compute_apps = "812\n"


def compute_in_a_daemon(node):
    cgroup = node.pod_cgroup(node.run_daemon_set_pod()).removeprefix(CGROUPS)
    compute(node, f"{cgroup}/cri-containerd-{ID}.scope")


def break_the_driver_in_use(node):
    compute(node)
    node.compute_apps = None


def run_slurmd(node, *processes):
    node.start("slurmd.service")
    for pid, name in enumerate(processes, 900):
        node.write(f"/proc/{pid}/comm", f"{name}\n")
    if processes:
        pids = "".join(f"{pid}\n" for pid in range(900, 900 + len(processes)))
        node.write(f"{CGROUPS}/system.slice/slurmd.service/cgroup.procs", pids)


def end_a_slurm_job(node):
    node.run_slurm_job(7)
    populate(node, "system.slice/slurmstepd.scope/job_7", 0)


def run_a_daemon_behind_a_damaged_checkpoint(node):
    node.add_gpu()
    node.run_daemon_set_pod()
    node.write(checkpoints.DEVICES, "{")


def keep_the_gpu_operator(node):
    node.add_gpu()
    node.write(checkpoints.DEVICES, checkpoints.devices({}))
    node.write("/sys/module/nvidia_uvm/refcnt", "2\n")
    for name in (gpu_operator.DEVICE_PLUGIN, gpu_operator.EXPORTER):
        gpu_operator.run_on(node, gpu_operator.pod_of(gpu_operator.operand(name)))


def keep_a_monitor_with_admin_access(node):
    node.add_gpu()
    monitor = gpu_operator.pod_of(gpu_operator.operand(gpu_operator.DRA_EXPORTER))
    status = gpu_operator.claim_status("gpu-0", admin=True)
    gpu_operator.prepare_claims(node, {gpu_operator.run_on(node, monitor): status})


def keep_a_cni_before_the_device_plugin(node):
    node.add_gpu()
    gpu_operator.run_on(node, gpu_operator.pod_of(gpu_operator.cni()))


def run_a_pod_before_the_device_plugin(node):
    node.add_gpu()
    node.run_pod(name="konnectivity")


def run_a_pod_with_a_nic(node):
    uid = node.run_pod(name="storage")
    node.write(checkpoints.DEVICES, checkpoints.devices({uid: ["0"]}, "nvidia.com/hostdev"))


GPU_WORK = {
    "the GPU pod trainer": lambda node: node.run_pod(gpu=True, name="trainer"),
    "the GPU pod etl": lambda node: node.run_pod(gpu=True, name="etl", static=True),
    "the GPU pod nvidia-dcgm": lambda node: node.run_daemon_set_pod(gpu=True),
    "the GPU pod nvidia-dcgm-exporter": compute_in_a_daemon,
    "every pod counts as a GPU pod": run_a_daemon_behind_a_damaged_checkpoint,
    "the Slurm job 4711": lambda node: node.run_slurm_job(),
    "the Slurm job of process 901": lambda node: run_slurmd(node, "slurmd", "slurmstepd"),
    "slurmd runs, and its jobs cannot be read": run_slurmd,
    "the container 3f4e8a1b9c0d": lambda node: populate(node, f"system.slice/docker-{ID}.scope"),
    "the container 3f4e8a1b": lambda node: populate(
        node, f"user.slice/user-1000.slice/user@1000.service/user.slice/libpod-{ID}.scope"
    ),
    "the container 3f4e": lambda node: populate(node, f"docker/{ID}"),
    "the container web": lambda node: node.write(
        "/run/containerd/io.containerd.runtime.v2.task/default/web/config.json", "{}"
    ),
    "the GPU process 812 (python3)": compute,
    "the GPU process 77": lambda node: node.write("/sys/class/kfd/kfd/proc/77/pasid", "32769\n"),
    "version mismatch": break_the_driver_in_use,
}
OTHER_WORK = {
    "the pod web-5d9": lambda node: node.run_pod(name="web-5d9"),
    "the pod konnectivity": run_a_pod_before_the_device_plugin,
    "the pod storage": run_a_pod_with_a_nic,
    "the pod db-0": lambda node: node.run_pod(name="db-0", labels=["controller-revision-hash"]),
    "the pod nodetune-connector-x": lambda node: node.run_pod(name="nodetune-connector-x"),
    "the pod nodetune-tuner-x": lambda node: node.run_pod(name="nodetune-tuner-x"),
}
WORK = {**GPU_WORK, **OTHER_WORK}
NO_WORK = {
    "a static pod": lambda node: node.run_pod(name="haproxy", static=True),
    "the GPU Operator": keep_the_gpu_operator,
    "a daemon before the device plugin": keep_a_cni_before_the_device_plugin,
    "a monitor with admin access": keep_a_monitor_with_admin_access,
    "an idle MPS server": lambda node: compute(node, name="nvidia-cuda-mps"),
    "an idle slurmd": lambda node: run_slurmd(node, "slurmd"),
    "a Slurm job that has ended": end_a_slurm_job,
    "a container that has ended": lambda node: populate(node, f"system.slice/docker-{ID}.scope", 0),
    "our own pod": lambda node: node.write(
        "/run/nodetune-session-0a1b/pod-uid", node.run_pod(name="any-name") + "\n"
    ),
}


def reboots(node, monkeypatch, evict_pods=False):
    ran = []

    def run(command, timeout_s=0):
        if command[-1] == "reboot":
            return ran.append(command)
        return node.answer(command)

    monkeypatch.setattr(commands, "run", run)
    assert reboot.start(evict_pods, str(node.root)) == bool(ran)
    return bool(ran)


@pytest.mark.parametrize("work", WORK)
def test_under_work_tiers_start_and_the_host_stays_where_it_is(node, work):
    WORK[work](node)
    before = [node.read(path) for path in LIVE_SETTINGS]
    node.apply()
    assert [node.read(path) for path in LIVE_SETTINGS] == before
    assert not node.path("/etc/systemd/system/slice.d").exists()
    assert "systemctl restart kubelet.service" not in node.commands
    assert "systemctl restart nodetune-agent.service" in node.commands


@pytest.mark.parametrize("work", WORK)
def test_the_runtime_restarts_only_under_pods_that_hold_no_gpu(node, work):
    WORK[work](node)
    node.apply()
    assert ("systemctl restart containerd.service" in node.commands) == (work in OTHER_WORK)
    assert "systemctl daemon-reload" not in node.commands


@pytest.mark.parametrize("work", WORK)
def test_the_node_refuses_a_reboot_under_work_and_names_it(node, monkeypatch, work):
    WORK[work](node)
    assert not reboots(node, monkeypatch)
    found = node.platform().work
    assert work in found.describe(found.workloads)
    assert reboots(node, monkeypatch, evict_pods=True) == ("pod" in work)


@pytest.mark.parametrize("left", NO_WORK)
def test_what_a_drain_leaves_behind_holds_nothing_up(node, monkeypatch, left):
    NO_WORK[left](node)
    _, pending = node.apply()
    assert [change for change in pending if not change.startswith("reboot")] == []
    assert reboots(node, monkeypatch)


def test_a_rollback_moves_nothing_under_work_and_keeps_the_program_to_finish_it(node):
    node.apply()
    node.run_slurm_job()
    before = [node.read(path) for path in LIVE_SETTINGS]
    _, pending = node.rollback()
    assert [node.read(path) for path in LIVE_SETTINGS] == before
    assert "remove /usr/local/bin/nodetune-node" in pending
