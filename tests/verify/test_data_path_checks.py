"""The data-path checks, run as the suite runs them, on stand-in servers and on captured ones."""

import os
import resource
from dataclasses import asdict

import pytest

from nodetune.fleet import captures
from nodetune.node.datapath import live_details
from nodetune.node.datapath.details import acs_control, collect_details
from nodetune.node.datapath.live_details import limits_of
from nodetune.node.snapshots import live
from tests import outside_data
from tests.stand_ins.gpu_server import (
    CLOSED_DRIVER,
    MI300X,
    NVSWITCH,
    PCI,
    RDMA,
    StandInServer,
    config_space,
)
from tests.stand_ins.node import StandInNode
from tests.verify.stand_in_host import StandInHost
from verify import test_data_path as checks

MACHINES = sorted(outside_data.MACHINES.glob("*.tar.gz"))
IDS = [name.removeprefix("test_") for name in vars(checks) if name.startswith("test_")]
GPU, NIC, GPU_PORT, SWITCH = "0000:13:00.0", "0000:14:00.0", "0000:12:00.0", "0000:11:00.0"
PORT = f"{RDMA}/mlx5_0/ports/1"
TRAINER = {"name": "ml/trainer/main", "gpus": 4, "rdma": True, "memlock": None, "ipc_lock": False}
TRAINER |= {"shm_bytes": 1 << 34, "shm_used": False}
LIVE = {"live": True, "fabric_manager": True, "gpu_containers": [TRAINER]}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """Returns each check's status and detail."""
    node = StandInNode(tmp_path_factory.mktemp("node") / "root")
    node.add_gpu()
    host = StandInHost(node)
    host.answers[live.snapshot] = host._snapshot({})

    def run(details):
        host.answers[live_details.details] = asdict(details)
        found = host.verify("-k", "test_data_path")["checks"]
        assert [check["id"] for check in found] == IDS
        return {check["id"]: (check["status"], check["detail"]) for check in found}

    return run


def with_status(found, status):
    return {name: detail for name, (has, detail) in found.items() if has == status}


def nvidia():
    server = StandInServer()
    server.add_device("/sys/devices/pci0000:00", "0000:00:07.0", NVSWITCH, 0)
    return server


def amd():
    server = StandInServer(gpu=MI300X).set(f"{PCI}/{GPU}/ras/umc_err_count", "ue: 0\nce: 12\n")
    return server.set(
        "/boot/config-6.8.0-51-generic", "CONFIG_PCI_P2PDMA=y\nCONFIG_DMABUF_MOVE_NOTIFY=y\n"
    )


def test_each_check_passes_on_a_healthy_server(judge):
    found = [judge(server.details(**LIVE)) for server in (nvidia(), amd())]
    assert [with_status(checked, "fail") for checked in found] == [{}, {}]
    assert {name for checked in found for name in with_status(checked, "pass")} == set(IDS)
    assert f"{GPU} by {NIC}" in found[0]["each_gpu_has_a_working_nic_nearby"][1]


FAULTS = {
    "acs": (
        lambda: nvidia().set(f"{PCI}/{GPU_PORT}/config", config_space(0x1D)),
        {"acs_": GPU_PORT},
    ),
    "iommu": (lambda: nvidia().set(f"{PCI}/{NIC}/iommu_group/type", "DMA-FQ\n"), {"iommu_": NIC}),
    "lost nic": (lambda: nvidia().remove(f"*/{NIC}*", "*/mlx5_0"), {"each_gpu": "on its switch"}),
    "cable": (
        lambda: nvidia().take_down("mlx5_0"),
        {"each_gpu": f"{NIC}, is down", "rdma_ports_are_active": "mlx5_0 port 1 is DOWN (Polling)"},
    ),
    "no subnet manager": (
        lambda: nvidia().set(f"{PORT}/state", "2: INIT\n"),
        {"each_gpu": "is down", "rdma_ports_are_active": "no subnet manager"},
    ),
    "rate": (
        lambda: nvidia().set(f"{PORT}/rate", "200 Gb/sec (2X NDR)\n"),
        {"rdma_ports_are_at": "200"},
    ),
    "flaps": (
        lambda: nvidia().set(f"{PORT}/counters/link_downed", "40\n"),
        {"rdma_links": "40 of"},
    ),
    "narrow switch": (
        lambda: nvidia().set(f"{PCI}/{SWITCH}/current_link_width", "8\n"),
        {"pcie_links": f"{SWITCH} has 8 of its 16 lanes"},
    ),
    "slow nic": (
        lambda: nvidia().set(f"{PCI}/{NIC}/current_link_speed", "2.5 GT/s PCIe\n"),
        {"pcie_links": "2.5 of its 32 GT/s"},
    ),
    "narrow amd": (
        lambda: amd().set(f"{PCI}/{GPU}/current_link_width", "4\n"),
        {"pcie_links": GPU},
    ),
    "closed driver": (
        lambda: nvidia().set("/proc/driver/nvidia/version", CLOSED_DRIVER),
        {"rdma_nics_can": "nvidia-peermem is not loaded"},
    ),
    "amd kernel": (
        lambda: amd().set("/boot/config-6.8.0-51-generic", "CONFIG_PCI_P2PDMA=y\n"),
        {"rdma_nics_can": "CONFIG_DMABUF_MOVE_NOTIFY"},
    ),
    "amd errors": (
        lambda: amd().set(f"{PCI}/{GPU}/ras/umc_err_count", "ue: 2\nce: 0\n"),
        {"amd_gpus": "2 uncorrected errors in umc"},
    ),
    "amd unbound": (lambda: amd().remove(f"*/{GPU}/driver"), {"amd_gpus": "does not drive"}),
}
LIVE_FAULTS = {
    "fabric_manager_is_running": {"fabric_manager": False},
    "gpu_pods_may_lock_memory_for_rdma": {"gpu_containers": [{**TRAINER, "memlock": 8 << 20}]},
    "gpu_pods_have_enough_shared_memory": {"gpu_containers": [{**TRAINER, "shm_bytes": 64 << 20}]},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_own_checks_and_no_other(judge, fault):
    build, due = FAULTS[fault]
    failed = with_status(judge(build().details(**LIVE)), "fail")
    assert len(failed) == len(due), failed
    for (name, detail), (start, words) in zip(failed.items(), due.items(), strict=True):
        assert name.startswith(start)
        assert words in detail


@pytest.mark.parametrize("check", LIVE_FAULTS)
def test_a_fault_of_a_process_fails_its_check(judge, check):
    found = judge(nvidia().details(**LIVE | LIVE_FAULTS[check]))
    assert list(with_status(found, "fail")) == [check]


def with_second_port():
    server = nvidia()
    server.add_rdma(server.resolve(f"{PCI}/0000:12:01.0"), "0000:14:00.1", "mlx5_9", 0)
    return server.take_down("mlx5_9")


BY_DESIGN = {
    "idle gpu": lambda: nvidia().set(f"{PCI}/{GPU}/current_link_speed", "2.5 GT/s PCIe\n"),
    "narrow slot": lambda: (
        nvidia()
        .set(f"{PCI}/{GPU}/current_link_width", "8\n")
        .set(f"{PCI}/{GPU_PORT}/max_link_width", "8\n")
    ),
    "second port with no cable": with_second_port,
    "slower model": lambda: (
        nvidia()
        .set(f"{PORT}/rate", "200 Gb/sec (4X HDR)\n")
        .set(f"{RDMA}/mlx5_0/board_id", "MT_1\n")
    ),
    "link that trained at boot": lambda: nvidia().set(f"{PORT}/counters/link_downed", "2\n"),
    "peer memory": lambda: (
        nvidia()
        .set("/proc/driver/nvidia/version", CLOSED_DRIVER)
        .set("/sys/module/nvidia_peermem/initstate", "live\n")
    ),
    "no iommu": lambda: nvidia().remove("*/iommu_group/*"),
}


@pytest.mark.parametrize("design", BY_DESIGN)
def test_what_is_so_by_design_fails_nothing(judge, design):
    assert with_status(judge(BY_DESIGN[design]().details(**LIVE)), "fail") == {}


@pytest.mark.parametrize(
    ("master", "driver", "status"),
    [("eth0", "hv_netvsc", "skip"), ("eth0", "virtio_net", "skip"), ("bond0", None, "fail")],
)
def test_a_nic_that_backs_a_vms_synthetic_interface_carries_no_gpu_traffic(
    judge, master, driver, status
):
    server = StandInServer(gpus=1).set("/proc/driver/nvidia/version", CLOSED_DRIVER)
    server.replace("/proc/cpuinfo", "avx2", "avx2 hypervisor")
    server.set(f"{PORT}/link_layer", "Ethernet\n").set(f"{PCI}/{NIC}/net/enP1s1/flags", "0x1803\n")
    above = f"/sys/devices/{'adapter' if driver else 'virtual'}/net/{master}"
    server.links[server.resolve(f"{PCI}/{NIC}/net/enP1s1/master")] = above
    if driver:
        server.links[f"{above}/device"] = "../../../adapter"
        server.links["/sys/devices/adapter/driver"] = f"../../bus/any/drivers/{driver}"
    found = judge(server.set(f"{above}/flags", "0x1003\n").details(**LIVE))
    assert found["rdma_nics_can_reach_gpu_memory"][0] == status


def test_a_vm_needs_acs_and_its_iommu(judge):
    server = FAULTS["acs"][0]().set(f"{PCI}/{GPU}/iommu_group/type", "DMA\n")
    found = judge(server.replace("/proc/cpuinfo", "avx2", "avx2 hypervisor").details(**LIVE))
    assert with_status(found, "fail") == {}
    assert "a VM needs ACS" in with_status(found, "skip")["acs_does_not_redirect_gpu_traffic"]


UNKNOWN = {
    "acs": (lambda: nvidia().remove("*/config"), "cannot read the configuration space"),
    "acs_does": (lambda: nvidia().set(f"{PCI}/{GPU_PORT}/config", config_space(0x5D)), "ATS"),
    "pcie": (lambda: nvidia().remove("*_link_*"), "reports none of their links"),
    "each_gpu": (lambda: nvidia().remove("*/numa_node", "*/local_cpulist"), "where its devices"),
    "rdma_nics": (lambda: amd().remove("/boot/config-*"), "options are not known"),
}


@pytest.mark.parametrize("check", UNKNOWN)
def test_what_a_running_node_does_not_say_fails(judge, check):
    build, words = UNKNOWN[check]
    [(name, detail)] = with_status(judge(build().details(**LIVE)), "fail").items()
    assert (name.startswith(check), words in detail) == (True, True)


def test_what_a_capture_lacks_does_not_pass(judge):
    server = nvidia().remove("*/config", "*_link_*", "*/iommu_group/*", "*/counters/*")
    passed = with_status(judge(server.details()), "pass")
    assert not [
        name for name in passed if name.startswith(("acs", "iommu", "pcie", "rdma_l", "fab"))
    ]


@outside_data.needs(outside_data.MACHINES)
@pytest.mark.parametrize("machine", MACHINES, ids=captures.machine_name)
def test_none_fails_on_a_captured_machine(judge, machine):
    assert with_status(judge(collect_details(captures.open_machine(machine))), "fail") == {}


def test_a_list_of_capabilities_that_loops_or_is_cut_short_is_survived():
    looping = bytes(256) + (0x0001 | 0x100 << 20).to_bytes(4, "little") * 960
    assert [acs_control(c) for c in (looping, bytes(64), b"\xff" * 4096)] == [0, None, None]


def test_a_real_processs_limits_are_read():
    found, soft = limits_of("/proc/self"), resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    shm = os.statvfs("/dev/shm")
    assert found["memlock"] == (None if soft == resource.RLIM_INFINITY else soft)
    assert found["shm_bytes"] == shm.f_blocks * shm.f_frsize
