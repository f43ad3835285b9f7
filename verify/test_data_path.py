"""Nothing slows the traffic between the GPUs, and from them to the network."""

import pytest

from nodetune.checking.calls import CheckCall
from nodetune.node.datapath import live_details, port_faults
from nodetune.node.datapath.details import RDMA
from nodetune.node.datapath.gpu_faults import DataPath

pytestmark = pytest.mark.gpu


@pytest.fixture
def details(context):
    if not (context.node.machine.gpus or context.node.snapshot.children(RDMA)):
        pytest.skip("it has no GPU and no RDMA device")
    return context.call_once(CheckCall(live_details.details.bind()), "cannot read its devices: ")


@pytest.fixture
def path(details):
    return DataPath(details)


@pytest.fixture
def judge(expect_none):
    def by(rule, *arguments):
        __tracebackhide__ = True
        try:
            expect_none(rule(*arguments))
        except port_faults.NotJudged as reason:
            pytest.skip(str(reason))

    return by


@pytest.mark.needs_applied("boot_args")
def test_acs_does_not_redirect_gpu_traffic(path, judge):
    """On bare metal, traffic between a GPU and a peer on its PCIe switch stays in that switch.

    Fix: Turn ACS off in the firmware, or at each boot with `setpci -s PORT ECAP_ACS+0x6.w=0000`.
    """
    judge(path.redirecting_ports)


@pytest.mark.needs_applied("boot_args")
def test_iommu_does_not_translate_gpu_traffic(path, judge):
    """On bare metal, the IOMMU is off or passes through for each GPU and RDMA NIC.

    Fix: Add "iommu=pt" to the profile's `kernel.args`, and apply with a reboot.
    """
    judge(path.translated_devices)


def test_each_gpu_has_a_working_nic_nearby(path, judge, say):
    """Each GPU's nearest RDMA NIC is up, and as near as the machine's other GPUs have theirs.

    Fix: Bring that NIC up, replace a missing one, or move a card to the GPU's socket.
    """
    judge(path.gpus_without_a_near_nic)
    say(path.nearest_nics())


def test_pcie_links_are_at_full_width_and_speed(path, judge):
    """No link above a GPU or an RDMA NIC has lost lanes, and no link above a NIC has lost speed.

    Fix: Reseat the card or its riser, and check the slot's speed in the firmware.
    """
    judge(path.slow_links)


def test_rdma_ports_are_active(path, judge):
    """Each RDMA port is active, apart from those that are switched off or spare.

    Fix: Check the cable, the switch's port and the subnet manager. Set an unused interface down.
    """
    judge(port_faults.inactive_ports, path.ports)


def test_rdma_ports_are_at_full_rate(path, judge):
    """No active port is slower than most of its model on the node, or on one InfiniBand lane.

    Fix: Reseat or replace the cable, and check the switch's port.
    """
    judge(port_faults.slow_ports, path.ports)


def test_rdma_links_have_few_errors(details, path, judge):
    """No active port has flapped or counted errors beyond what its uptime allows.

    Fix: Clean or replace the cable and its transceivers, then `perfquery --Reset_only`.
    """
    judge(
        port_faults.noisy_ports,
        path.ports,
        float(details.value("/proc/uptime").partition(" ")[0] or 0),
    )


@pytest.mark.needs_applied("modules")
def test_rdma_nics_can_reach_gpu_memory(path, judge):
    """The GPU's driver offers its memory to RDMA NICs, as peer memory or through dma-buf.

    Fix: Add "nvidia-peermem" to `kernel.modules`, or use a driver and a kernel with dma-buf.
    """
    judge(path.missing_peer_memory)


def test_fabric_manager_is_running(path, judge):
    """A machine with NVSwitches runs the fabric manager, without which CUDA does not start.

    Fix: `systemctl enable --now nvidia-fabricmanager`, in the driver's own version.
    """
    judge(path.stopped_fabric_manager)


def test_amd_gpus_are_driven_and_have_no_uncorrected_errors(path, judge):
    """amdgpu drives each AMD GPU, and has counted no uncorrected error.

    Fix: See `dmesg`. Drain the node and reboot it, and replace the GPU if the errors return.
    """
    judge(path.faulty_amd_gpus)


@pytest.mark.workload
def test_gpu_pods_may_lock_memory_for_rdma(path, judge):
    """Each container with a GPU and an RDMA device has no memlock limit, or has IPC_LOCK.

    Fix: Set `containers.memlock = "unlimited"`, or give the container the capability IPC_LOCK.
    """
    judge(path.low_memlock_limits)


@pytest.mark.workload
def test_gpu_pods_have_enough_shared_memory(path, judge):
    """No container with several GPUs, RDMA or files in /dev/shm has only the default 64 MiB there.

    Fix: Mount an emptyDir with `medium: Memory` at /dev/shm.
    """
    judge(path.small_shared_memory)
