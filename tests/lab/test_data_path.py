"""The data-path checks on what QEMU can model: an IOMMU, a PCIe switch and soft RoCE.

Two emulated ATI display cards stand in for GPUs, and the guest is told that it is bare metal.
"""

import json
import re

import pytest

from nodetune.fleet import bundle
from nodetune.node.datapath import live_details
from tests.lab.node import FULL_PACKAGES, manifest

DEVICES = """
-device intel-iommu -global x86_64-cpu.hypervisor=off
-device pcie-root-port,id=root,chassis=1 -device x3130-upstream,id=switch,bus=root
-device xio3130-downstream,id=port0,bus=switch,chassis=2 -device ati-vga,bus=port0,romfile=
-device xio3130-downstream,id=port1,bus=switch,chassis=3 -device ati-vga,bus=port1,romfile=
"""


@pytest.fixture(scope="module")
def lab(boot):
    # Debian's cloud kernel has no soft RoCE.
    return boot(devices=tuple(DEVICES.split()), packages=FULL_PACKAGES)


def judged(lab, check):
    found = lab.nodetune("verify", "--quick", expect=1)["checks"]
    return [(c["status"], c["detail"]) for c in found if c["id"] in check.split()]


def details(lab):
    return bundle.answer(
        live_details.details, lab.run(*bundle.command_and_stdin(live_details.details.bind()))
    )


def test_a_translating_iommu_and_a_dead_link_fail_and_pass_once_mended(lab):
    checks = "iommu_does_not_translate_gpu_traffic rdma_ports_are_active"
    # In a namespace, since systemd-networkd would bring the far end up.
    lab.run(
        "ip netns add switch; ip link add near type veth peer name far netns switch; "
        "ip link set near up; modprobe rdma_rxe; rdma link add rxe0 type rxe netdev near"
    )
    assert "state DOWN" in lab.run("rdma link")
    groups = "$(dirname $(grep -l 0x1002 /sys/bus/pci/devices/*/vendor))"
    mode = f"for gpu in {groups}; do echo {{}} > $gpu/iommu_group/type; done"
    lab.run(mode.format("DMA"))
    (iommu, translated), (port, down) = judged(lab, checks)
    assert (iommu, "(mode DMA)" in translated) == ("fail", True)
    assert (port, "rxe0 port 1 is DOWN" in down) == ("fail", True)
    lab.run(f"{mode.format('identity')}; ip -n switch link set far up")
    assert [status for status, _ in judged(lab, checks)] == ["pass", "pass"]


def test_the_acs_register_is_read_as_the_kernel_set_it(lab):
    """QEMU's switch has no ACS. Its root port has, and Linux turns that on under an IOMMU."""
    control = details(lab).facts["acs"]
    assert sorted(control.values()) == [0, 0, 0, 0x1D]


def test_a_real_gpu_pods_shared_memory_fails_at_the_default_size(lab):
    roomy, small = (
        manifest(name, "echo > /dev/shm/used; sleep 9999", NVIDIA_VISIBLE_DEVICES="GPU-0")
        for name in ("roomy", "small")
    )
    roomy["spec"]["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
    roomy["spec"]["containers"][0]["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    lab.start_pods(roomy, small)
    [(status, detail)] = judged(lab, "gpu_pods_have_enough_shared_memory")
    assert (status, re.findall(r"/(\w+)-lab-node", detail)) == ("fail", ["small"])


def test_compare_reads_the_live_node(lab, nodetune, tmp_path):
    assert nodetune("capture", lab.inventory, "--out", tmp_path).returncode == 0
    done = nodetune("compare", lab.inventory, "--json")
    assert "(4 CPUs, 2 GPUs)" in json.loads(done.stdout)["shapes"][0]["name"]
    assert nodetune("compare", tmp_path, "--json").stdout == done.stdout
