"""`tiers.placement = "gpu-local"`, in an agent that a stand-in runtime calls."""

import pytest

from nodetune.model.cpuset import CpuSet
from nodetune.model.pod import Pod
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.gpu_locality import cpus_near
from nodetune.node.tiers.agent import placer, service
from nodetune.node.tiers.locality import Locality
from tests.stand_ins import checkpoints
from tests.stand_ins.runtime import wait_until

TWO_CPUS = 79  # as the kubelet's weight


@pytest.fixture
def runtime(make_runtime):
    runtime = make_runtime()
    runtime.place_pods(["0-7", "8-15"], reserved="0,8")
    return runtime


@pytest.fixture
def placing(runtime):
    runtime.start_agent()
    runtime.accept()
    return runtime


def start_trainer(runtime, numa_node=1):
    pod = runtime.make_pod(TWO_CPUS)
    allocated = checkpoints.devices({pod["uid"]: ["GPU-a"]}, numa_node=numa_node)
    runtime.kubelet.write(checkpoints.DEVICES, allocated)
    runtime.call("RunPodSandbox", "PodCall", pod=pod)
    runtime.call("CreateContainer", "PodCall", pod=pod)
    return pod


def give_away(runtime, cpus, uid="another-pod"):
    shared = str(CpuSet.parse("0-15") - CpuSet.parse(cpus))
    runtime.kubelet.write(checkpoints.CPUS, checkpoints.cpus(shared, {uid: cpus}))


def test_a_gpu_pod_is_near_by_the_reply_and_batch_pods_move_away_and_back(placing):
    batch, normal = placing.run_pod(20, tier="batch"), placing.run_pod(20)
    trainer = start_trainer(placing)
    assert placing.cpus(trainer) == "8-15"
    placing.settle()
    assert (placing.cpus(batch), placing.cpus(normal)) == ("0-7", "")
    placing.remove_pod(trainer)
    placing.settle()
    assert placing.cpus(batch) == "0-15"


def test_a_gpu_of_unknown_locality_changes_nothing(placing):
    batch, trainer = placing.run_pod(20, tier="batch"), start_trainer(placing, numa_node=-1)
    placing.settle()
    assert (placing.cpus(trainer), placing.cpus(batch)) == ("", "")


@pytest.mark.parametrize(("taken", "left"), [("12-15", "8-11"), ("10-15", "0-9")])
def test_pods_leave_a_guaranteed_pods_cpus_before_it_starts(placing, taken, left):
    trainer, guaranteed = start_trainer(placing), placing.make_pod(160, qos="guaranteed")
    give_away(placing, taken, guaranteed["uid"])
    placing.call("RunPodSandbox", "PodCall", pod=guaranteed)
    assert (placing.cpus(trainer), placing.cpus(guaranteed)) == (left, "")
    give_away(placing, "")
    wait_until(lambda: placing.cpus(trainer) == "8-15")


def test_a_pod_is_widened_if_the_pool_changes_while_the_agent_is_down(placing):
    trainer = start_trainer(placing)
    placing.kill_agent()
    give_away(placing, "9-15")
    placer.follow_pool(str(placing.root))
    assert CpuSet.parse("0-8") <= CpuSet.parse(placing.cpus(trainer))


def test_a_damaged_checkpoint_widens_the_pod(placing):
    trainer = start_trainer(placing)
    placing.kubelet.write(checkpoints.CPUS, '{"policyName": "static", "defaultCp')
    wait_until(lambda: placing.cpus(trainer) == "0-15")


def test_release_gives_back_every_cpu(placing):
    trainer, normal = start_trainer(placing), placing.run_pod(20)
    placing.kill_agent()
    service.release(str(placing.root))
    assert (placing.cpus(trainer), placing.cpus(normal)) == ("0-15", "")


def test_an_agent_with_placement_turned_off_gives_back_every_cpu(placing):
    trainer = start_trainer(placing)
    placing.reserved = ""
    placing.start_agent()
    wait_until(lambda: placing.cpus(trainer) == "0-15")


def test_a_gpu_is_found_in_sysfs_where_its_device_plugin_gives_no_topology(runtime):
    for minor, (address, node) in enumerate({"0000:17:00.0": 0, "0000:CA:00.0": 1}.items()):
        about = f"Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-{minor}f\nDevice Minor: \t {minor}\n"
        runtime.kubelet.write(f"/proc/driver/nvidia/gpus/{address}/information", about)
        runtime.kubelet.write(f"/sys/bus/pci/devices/{address.lower()}/numa_node", f"{node}\n")
    named = (["GPU-1f"], ["/dev/nvidia0"], ["GPU-0f", "GPU-1f"], ["GPU-1f", "MIG-9"])
    found = [str(cpus_near(Folder(str(runtime.root)), names)) for names in named]
    assert found == ["8-15", "0-7", "0-15", ""]


@pytest.mark.parametrize(("far_gib", "warning"), [(3, "75% of its memory far"), (0, None)])
def test_memory_far_from_the_gpu_is_a_warning(runtime, far_gib, warning):
    pod = Pod("1", "jobs", "trainer", "kubepods/pod1", {}, gpus=["GPU-a"])
    runtime.kubelet.write(checkpoints.DEVICES, checkpoints.devices({"1": ["GPU-a"]}, numa_node=1))
    sizes = f"anon N0={far_gib << 30} N1={1 << 30}\nfile N0={50 << 30} N1=0\n"
    runtime.kubelet.write("/sys/fs/cgroup/kubepods/pod1/memory.numa_stat", sizes)
    found = Locality(CpuSet(), str(runtime.root)).distance_warning(pod, {})
    assert warning in found if warning else found is None
