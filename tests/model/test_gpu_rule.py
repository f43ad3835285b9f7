"""The node, the rollout and the cluster process agree on what a GPU is."""

import pytest

from nodetune.cluster.objects import ApiPod
from nodetune.fleet.rollout.cluster import ClusterNode
from nodetune.fleet.rollout.pods import PodInfo
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.gpu_allocations import GpuAllocations, GpuRequest
from nodetune.node.pods.gpu_locality import cpus_near
from tests.stand_ins import checkpoints, gpu_operator

UUID = "GPU-8f6d2c1e-4b7a-49d3-a1c5-0e9b3f7d6a21"
GPUS = [
    "nvidia.com/gpu", "nvidia.com/gpu.shared", "nvidia.com/mig-1g.10gb", "nvidia.com/gpu-10gb",
    "nvidia.com/mig-1g.10gb.me", "nvidia.com/vgpu", "nvidia.com/pgpu", "nvidia.com/GA102GL_A10",
    "nvidia.com/NVIDIA_A10-12Q", "nvidia.com/a100", "nvidia.com/tesla-t4", "amd.com/gpu",
    "amd.com/cpx_nps4", "gpu.intel.com/i915", "gpu.intel.com/xe", "volcano.sh/vgpu-number",
    "aliyun.com/gpu-count", "deviceclass.resource.kubernetes.io/gpu.nvidia.com",
]  # fmt: skip
SHARES = [
    "nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores",
    "nvidia.com/gpu-memory", "volcano.sh/vgpu-memory", "volcano.sh/vgpu-cores",
    "aliyun.com/gpu-mem", "aliyun.com/gpu-core.percentage", "koordinator.sh/gpu",
    "koordinator.sh/gpu-memory-ratio", "tencent.com/vcuda-core", "gpu.intel.com/millicores",
]  # fmt: skip
OTHERS = [
    "nvidia.com/hostdev", "nvidia.com/mlnxnics", "nvidia.com/rdma_shared_device_a",
    "nvidia.com/sriov_rdma", "nvidia.com/roce_gdr", "nvidia.com/ib0", "nvidia.com/cx7_p0",
    "nvidia.com/gpu_rdma", "nvidia.com/gpudirect", "nvidia.com/priority", "rdma/hca", "rdma/gpu0",
    "networking.gke.io.networks/gpu-nic0", "vpc.amazonaws.com/efa", "amd.com/nic",
    "gpu.intel.com/i915_monitoring", "deviceclass.resource.kubernetes.io/dra.net",
]  # fmt: skip


def pod_with(limits):
    return gpu_operator.pod_of(gpu_operator.trainer(limits))


def allocations(node):
    return GpuAllocations(Folder(str(node.root)))


@pytest.fixture
def files(tmp_path):
    """Only what a test writes, which is quicker to make than a whole node."""

    class Files:
        root = tmp_path

        def write(self, path, text):
            (tmp_path / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path[1:]).write_text(text)

    return Files()


@pytest.mark.parametrize("resource", GPUS + SHARES + OTHERS)
def test_a_nic_holds_no_gpu_and_a_share_of_one_is_not_counted(files, resource):
    holds, count = resource not in OTHERS, 2 if resource in GPUS else 0
    files.write(checkpoints.DEVICES, checkpoints.devices({"u": ["7", "8"]}, resource))
    assert bool(allocations(files).gpus_of("u")) == holds
    assert PodInfo.read(pod_with({resource: "2"})).has_gpu == holds
    assert ApiPod.read(pod_with({resource: "2"})).gpus == count
    assert sum(ClusterNode({"status": {"allocatable": {resource: "2"}}}).gpus.values()) == count


def test_a_limit_of_zero_holds_no_gpu():
    assert not PodInfo.read(pod_with({"nvidia.com/gpu": "0"})).has_gpu


@pytest.mark.parametrize(
    ("device", "holds"),
    [(UUID, True), ("nvidia3", True), ("0000:17:00.0", True), ("0000:18:00.2", False)],
)
def test_on_the_node_a_gpu_under_a_sites_own_name_is_known_by_its_id(files, device, holds):
    for address, kind, vendor in (("17:00.0", "0302", "10de"), ("18:00.2", "0207", "15b3")):
        files.write(f"/sys/bus/pci/devices/0000:{address}/class", f"0x{kind}00\n")
        files.write(f"/sys/bus/pci/devices/0000:{address}/vendor", f"0x{vendor}\n")
    files.write(checkpoints.DEVICES, checkpoints.devices({"u": [device]}, "example.com/fast"))
    assert bool(allocations(files).gpus_of("u")) == holds


@pytest.fixture
def two_sockets(files):
    """NVIDIA's GPU with the minor number 1 and AMD's at c1 are on the second socket."""
    for node, cpus in enumerate(("0-7", "8-15")):
        files.write(f"/sys/devices/system/node/node{node}/cpulist", f"{cpus}\n")
    for address, node in {"17": 0, "ca": 1, "05": 0, "c1": 1}.items():
        files.write(f"/sys/bus/pci/devices/0000:{address}:00.0/numa_node", f"{node}\n")
    for minor, (address, name) in enumerate({"17": "GPU-0", "ca": UUID}.items()):
        about = f"Model: \t\t NVIDIA H100\nGPU UUID: \t {name}\nDevice Minor: \t {minor}\n"
        files.write(f"/proc/driver/nvidia/gpus/0000:{address}:00.0/information", about)
    files.write("/sys/class/drm/renderD136/dev", "226:136\n")
    (files.root / "sys/class/drm/renderD136/device").symlink_to("../../../0000:c1:00.0")
    return files


def near(files, uid="u", request=None):
    return str(cpus_near(Folder(str(files.root)), allocations(files).gpus_of(uid, request)))


@pytest.mark.parametrize(
    "device",
    [
        UUID, f"{UUID}::3", f"MIG-{UUID}/7/0", "1", "1:0", "nvidia1", "nvidia1/vgpu2",
        "nvidia1/gi3/vgpu0", "0000:c1:00.0", "00000000:CA:00.0", f"nvidia.com/gpu={UUID}",
    ],
)  # fmt: skip
def test_each_form_of_a_device_plugins_id_finds_its_gpu(two_sockets, device):
    two_sockets.write(checkpoints.DEVICES, checkpoints.devices({"u": [device]}))
    assert near(two_sockets) == "8-15"


@pytest.mark.parametrize(
    ("driver", "device"),
    [("nvidia", "gpu-1"), ("nvidia", "gpu-1-mig-1g10gb-19-0"), ("amd", "gpu-0-136")],
)
def test_each_form_of_a_dra_drivers_name_finds_its_gpu(two_sockets, driver, device):
    claims = checkpoints.claims({"u": [device]}, f"gpu.{driver}.com")
    two_sockets.write("/var/lib/kubelet/dra_manager_state", claims)
    assert near(two_sockets) == "8-15"


def test_gpus_that_are_named_by_address_keep_their_own_numa_nodes(two_sockets):
    by_pod = {"a": ["0000:05:00.0"], "b": ["0000:c1:00.0"]}
    two_sockets.write(checkpoints.DEVICES, checkpoints.devices(by_pod, "amd.com/gpu"))
    assert [near(two_sockets, uid) for uid in by_pod] == ["0-7", "8-15"]


def test_an_id_that_matches_no_gpu_is_held_in_an_unknown_place(two_sockets):
    two_sockets.write(checkpoints.DEVICES, checkpoints.devices({"u": ["amdgpu_xcp_3"]}))
    assert (bool(allocations(two_sockets).gpus_of("u")), near(two_sockets)) == (True, "")


def test_a_sharing_schedulers_choice_counts_and_not_the_kubelets_token(two_sockets):
    two_sockets.write(checkpoints.DEVICES, checkpoints.devices({"u": [f"{UUID}-4"]}))
    request = GpuRequest("main", ["NVIDIA_VISIBLE_DEVICES=GPU-0"], [])
    assert near(two_sockets, request=request) == "0-7"


def test_on_the_node_a_claim_with_admin_access_holds_no_gpu(files):
    statuses = {
        "monitor": gpu_operator.claim_status("gpu-0", "gpu-1", admin=True),
        "trainer": gpu_operator.claim_status("gpu-1"),
        "both": gpu_operator.claim_status("gpu-0", "gpu-1", admin=True),
    }
    del statuses["both"]["allocation"]["devices"]["results"][0]["adminAccess"]
    gpu_operator.prepare_claims(files, statuses)
    held = [allocations(files).gpus_of(uid) for uid in statuses]
    assert held == [set(), {"/dev/nvidia1"}, {"/dev/nvidia0"}]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"v2": {"preparedClaims": {"claim-of-u": {"status": {}}}}}', '{"v9": {}}']
)
def test_on_the_node_a_claim_that_cannot_be_read_holds_its_gpus(files, text):
    gpu_operator.prepare_claims(files, {"u": gpu_operator.claim_status("gpu-0", admin=True)})
    files.write(f"/var/lib/kubelet/plugins/{gpu_operator.DRIVER}/checkpoint.json", text)
    assert allocations(files).gpus_of("u") == {"/dev/nvidia0"}


@pytest.mark.parametrize(
    ("name", "gpus"),
    [
        (f"nvidia.com/gpu={UUID}", {UUID}),
        ("k8s.gpu.nvidia.com/claim=dab5ab50-d59a-42a6-af16-cfd4628c0f7a-gpu-0", {"/dev/nvidia0"}),
        ("k8s.compute-domain.nvidia.com/claim=dab5ab50-channel-0", set()),
        ("management.nvidia.com/gpu=all", set()),
    ],
)
def test_before_any_plugin_has_registered_a_cdi_name_tells(files, name, gpus):
    assert allocations(files).gpus_of("u", GpuRequest("main", [], [], [name])) == gpus
