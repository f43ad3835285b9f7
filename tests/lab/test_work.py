"""A node of a real cluster, with work on it. The tests are steps, in order, on one node.

The device plugin, the GPU Operator's DaemonSets and nvidia-persistenced are stand-ins.
"""

import pytest

from tests.lab.control_plane import ControlPlane, eventually
from tests.lab.node import GATE, GPU, MANIFESTS, SPIN, manifest
from tests.lab.saved_states import STOCK
from tests.stand_ins import device_plugin

PODS = "/api/v1/namespaces/default/pods"
APPS = "/apis/apps/v1/namespaces/default"
NODE = "/api/v1/nodes/a"
OPERATOR = ("nvidia-dcgm-exporter", "gpu-feature-discovery")
UNDISTURBED = """
cat /proc/sys/kernel/random/boot_id /var/lib/kubelet/cpu_manager_state /etc/default/irqbalance
cat /sys/fs/cgroup/system.slice/cpuset.cpus.effective /sys/devices/virtual/workqueue/cpumask
cat /proc/irq/default_smp_affinity; systemctl show -p InvocationID kubelet containerd
journalctl -b _PID=1 -o cat | grep -c '^Reloading' || true
ls /run/containerd/io.containerd.runtime.v2.task/k8s.io
"""
STAND_INS = {
    "/etc/systemd/system/stand-in-persistenced.service": """
        [Service]
        ExecStartPre=-/bin/mknod /dev/nvidia0 c 1 3
        ExecStart=/bin/sh -c 'exec sleep infinity 3<> /dev/nvidia0'
        [Install]
        WantedBy=multi-user.target
    """,
    "/etc/systemd/system/stand-in-device-plugin.service": """
        [Service]
        ExecStart=/usr/bin/python3 /root/device-plugin
        [Install]
        WantedBy=multi-user.target
    """,
}


def workload(name, resources=None):
    container = {"name": "main", "image": "localhost/busybox:lab", "resources": resources or {}}
    pod = {"hostNetwork": True, "terminationGracePeriodSeconds": 1, "containers": [container]}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    return {
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    }


def pods_of(plane, name):
    return plane.call("GET", f"{PODS}?labelSelector=app={name}")["items"]


def start(plane, kind, name, resources=None):
    plane.call("POST", f"{APPS}/{kind}", workload(name, resources))
    eventually(lambda: [p for p in pods_of(plane, name) if p["status"]["phase"] == "Running"])


@pytest.fixture(scope="module")
def lab(boot):
    node = boot(STOCK)
    node.write({"/root/device-plugin": device_plugin.zipapp(), **STAND_INS})
    node.run("systemctl enable --now stand-in-persistenced stand-in-device-plugin")
    return node


@pytest.fixture(scope="module")
def plane(lab, tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        plane.start()
        plane.join(lab, "a")
        eventually(lambda: "nvidia.com/gpu" in plane.call("GET", NODE)["status"]["allocatable"])
        for name in OPERATOR:
            start(plane, "daemonsets", name)
        yield plane


def apply(lab, plane, *options, expect):
    return lab.nodetune("apply", "--yes", "--kubeconfig", plane.kubeconfig, *options, expect=expect)


def test_a_plain_apply_under_a_gpu_pod_starts_tiers_and_leaves_the_rest_pending(lab, plane):
    start(plane, "deployments", "trainer", GPU)
    before = lab.run(UNDISTURBED)
    result = apply(lab, plane, expect=3)
    print(result["notes"], result["check_counts"])
    assert lab.run(UNDISTURBED) == before
    assert "it runs the GPU pod default/trainer-" in str(result["notes"])
    assert not [name for name in OPERATOR if name in str(result["notes"])]
    assert (result["cordoned"], result["check_counts"]["fail"]) == (False, 0)
    assert result["check_counts"]["pass"]
    lab.wait_for("grep trainer /run/nodetune-agent/status.json")
    plane.call("DELETE", f"{APPS}/deployments/trainer")
    eventually(lambda: not pods_of(plane, "trainer"))


def test_a_drained_node_with_the_gpu_operators_daemons_needs_no_consent(lab, plane):
    plane.call("PATCH", NODE, {"spec": {"unschedulable": True}})
    result = apply(lab, plane, "--no-drain", expect=3)
    assert [change.split()[0] for change in result["pending"]] == ["reboot"]
    assert lab.run("cat /sys/fs/cgroup/user.slice/cpuset.cpus.effective") == "0-1\n"
    assert '"policyName":"static"' in lab.run("cat /var/lib/kubelet/cpu_manager_state")
    plane.call("PATCH", NODE, {"spec": {"unschedulable": False}})


def test_a_deleted_batch_pod_ends_beside_a_critical_pod_on_every_cpu(lab, plane):
    """test_tier_shares.py has more pairings, on too many CPUs for an emulator to fill."""
    grace_s = 5
    spinners = f"{GATE}for cpu in 1 2 4 8; do taskset $cpu sh -c '{SPIN}' & done; wait"
    batch = manifest("batch", spinners, "batch")
    batch["spec"]["terminationGracePeriodSeconds"] = grace_s
    # It ignores SIGTERM, so it has to be killed.
    command = batch["spec"]["containers"][0]["command"]
    command[-1] = command[-1].replace("trap exit TERM", "")
    critical = manifest("critical", spinners, "critical", {"requests": {"cpu": "500m"}})
    _, cgroup = lab.start_pods(critical, batch)
    assert lab.setting(cgroup) == "idle"
    now, running = "cut -d' ' -f1 /proc/uptime", f"grep -qs 'populated 1' {cgroup}/cgroup.events"
    wait = f'timeout 90 sh -c "while {running}; do sleep 0.5; done"'
    script = f"touch /run/notes/go; sleep 8; {now}; rm {MANIFESTS}/batch.json; {wait}; {now}"
    deleted_at, gone_at = map(float, lab.run(script).split())
    print(f"gone {gone_at - deleted_at - grace_s:.1f} s after its grace period")
    print(lab.run("journalctl -o short-monotonic -u containerd -u nodetune-agent -n 25"))
    assert gone_at - deleted_at - grace_s <= 10
