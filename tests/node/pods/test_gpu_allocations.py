import json

import pytest

from nodetune.node.linux.tree import Folder
from nodetune.node.pods.gpu_allocations import GpuAllocations, GpuRequest
from tests.stand_ins import checkpoints

DRA = "/var/lib/kubelet/dra_manager_state"
EVERY_DEVICE = ["/dev/nvidiactl", "/dev/nvidia0", "/dev/nvidia1"]
PRIVILEGED = GpuRequest("main", [], ["/dev/kmsg", *EVERY_DEVICE])


def gpus_of(node, uid, request=None):
    return GpuAllocations(Folder(str(node.root))).gpus_of(uid, request)


def visible(*values, devices=()):
    return GpuRequest("main", [f"NVIDIA_VISIBLE_DEVICES={value}" for value in values], devices)


def test_the_device_checkpoint_does_not_move_with_the_kubelets_root(node):
    node.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--root-dir=/data/kubelet\n")
    uid = node.run_pod(gpu=True)
    assert node.platform().work.with_gpu == [uid]


@pytest.mark.parametrize(
    "files",
    [
        {"/etc/default/kubelet": "KUBELET_EXTRA_ARGS=--root-dir /data/kubelet/\n"},
        {
            "/sys/fs/cgroup/system.slice/kubelet.service/cgroup.procs": "7\n",
            "/proc/7/cmdline": "/opt/bin/kubelet\0--root-dir=/data/kubelet\0",
        },
        {
            "/etc/systemd/system/k3s.service": "[Service]\nExecStart=/usr/local/bin/k3s server\n",
            "/etc/rancher/k3s/config.yaml": 'kubelet-arg: ["root-dir=/data/kubelet"]\n',
        },
    ],
)
def test_the_dra_checkpoint_moves_with_the_kubelets_root(node, files):
    for path, text in files.items():
        node.write(path, text)
    uid, _ = node.run_pod(), node.run_pod()
    node.write("/data/kubelet/dra_manager_state", checkpoints.claims({uid: ["gpu-1"]}))
    assert node.platform().work.with_gpu == [uid]


def test_a_privileged_container_holds_what_the_kubelet_gave_it(node):
    node.write(checkpoints.DEVICES, checkpoints.devices({"by-plugin": ["GPU-a::2"]}))
    node.write(DRA, checkpoints.claims({"by-claim": ["gpu-1"]}))
    assert gpus_of(node, "by-plugin", PRIVILEGED) == {"GPU-a"}
    assert gpus_of(node, "by-claim", PRIVILEGED) == {"/dev/nvidia1"}
    assert gpus_of(node, "neither", PRIVILEGED) == set()


def test_a_sidecar_holds_none_of_its_pods_gpus(node):
    node.write(checkpoints.DEVICES, checkpoints.devices({"by-plugin": ["GPU-a"]}))
    node.write(DRA, checkpoints.claims({"by-claim": ["gpu-1"]}))
    for uid in ("by-plugin", "by-claim"):
        assert gpus_of(node, uid)
        assert not gpus_of(node, uid, GpuRequest("sidecar", [], []))


@pytest.mark.parametrize("values", [["all"], ["all", "void"], ["void"]])
def test_devices_that_an_images_own_variable_brought_are_no_allocation(node, values):
    node.write(checkpoints.DEVICES, checkpoints.devices({}))
    assert not gpus_of(node, "exporter", visible(*values, devices=EVERY_DEVICE))


def test_a_gpu_that_a_sharing_scheduler_names_is_held(node):
    node.write(checkpoints.DEVICES, checkpoints.devices({"reservation": ["GPU-a"]}))
    uid = node.run_pod()
    spec = {
        "process": {"env": ["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=GPU-a"]},
        "linux": {"cgroupsPath": f"{node.pod_cgroup(uid).rpartition('/')[2]}:cri-containerd:c"},
    }
    node.write(
        "/run/containerd/io.containerd.runtime.v2.task/k8s.io/c/config.json", json.dumps(spec)
    )
    assert node.platform().work.with_gpu == [uid]


def test_other_devices_are_not_gpus(node):
    node.add_gpu()
    uid = node.run_pod()
    node.write(checkpoints.DEVICES, checkpoints.devices({uid: ["0"]}, "rdma/hca"))
    node.write(DRA, checkpoints.claims({uid: ["eth1"]}, "dra.net"))
    assert not node.platform().work.with_gpu


def test_a_claim_that_is_being_prepared_counts(node):
    uid = node.run_pod()
    node.write(f"{node.pod_cgroup(uid)}/cgroup.events", "populated 0\n")
    node.write(DRA, checkpoints.claims({uid: []}))
    assert node.platform().work.with_gpu == [uid]


def test_pods_under_a_cgroup_root_are_seen(node):
    uid = "0a1b2c3d-0000-1111-2222-333344445555"
    parent = "/sys/fs/cgroup/k.slice/k-kubepods.slice/k-kubepods-burstable.slice"
    name = f"k-kubepods-burstable-pod{uid.replace('-', '_')}.slice"
    node.write(f"{parent}/{name}/cgroup.events", "populated 1\n")
    assert node.platform().work.pods == [uid]


@pytest.mark.parametrize(
    "files",
    [
        {checkpoints.DEVICES: ""},
        {checkpoints.DEVICES: checkpoints.devices({"other": ["GPU-a"]})[:40]},
        {checkpoints.DEVICES: '{"Data": {"Entries": []}}'},
        {checkpoints.DEVICES: checkpoints.devices({}), DRA: '{"version": "v1", "entries": []}'},
    ],
)
def test_where_the_checkpoints_cannot_tell_every_pod_of_a_gpu_node_counts(node, files):
    uid = node.run_pod()
    for path, text in files.items():
        node.write(path, text)
    assert not node.platform().work.with_gpu
    node.add_gpu()
    assert node.platform().work.with_gpu == [uid]
    assert node.platform().work.gpu_problem
    assert "restart containerd.service" in node.apply()[1]


def test_a_dra_driver_with_no_claims_tells_that_no_pod_has_a_gpu(node):
    node.add_gpu()
    node.run_pod()
    node.write(DRA, checkpoints.claims({}))
    node.write("/var/lib/kubelet/plugins_registry/gpu.nvidia.com-reg.sock", "")
    assert not node.platform().work.with_gpu


def test_the_kubelets_root_is_read_again_when_its_unit_restarts(node):
    tree = Folder(str(node.root))

    node.write("/data/kubelet/dra_manager_state", "cut")
    assert GpuAllocations(tree).problem is None
    node.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--root-dir=/data/kubelet\n")
    node.start("kubelet.service")
    assert "/data/kubelet" in GpuAllocations(tree).problem
