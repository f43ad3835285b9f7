import errno
import os
import re

import pytest

from nodetune.model.errors import NodetuneError
from nodetune.node.apply.reads import reads_for
from nodetune.node.knobs import irqs
from nodetune.node.linux import envfile, files, irq_affinity
from nodetune.node.linux.reads import Reads
from nodetune.node.snapshots import live
from tests.verify.stand_in_host import StandInHost

IRQBALANCE = "/etc/default/irqbalance"


def affinities(node):
    return [node.read(f"/proc/irq/{irq}/smp_affinity_list").strip() for irq in (24, 25, 26)]


@pytest.fixture
def kernel_refuses_irq_25(monkeypatch):
    """A stand-in for the kernel's refusal, which a plain file never gives to root."""
    write = files.write_setting

    def refuse_with(code):
        def refusing(path, value):
            if "/irq/25/" in path:
                raise OSError(code, "refused")
            write(path, value)

        monkeypatch.setattr(files, "write_setting", refusing)

    return refuse_with


@pytest.mark.parametrize("code", [errno.EIO, errno.EPERM])
def test_a_refused_irq_is_unmovable_and_the_rest_go_on(node, kernel_refuses_irq_25, code):
    kernel_refuses_irq_25(code)
    node.apply()
    assert affinities(node) == ["0,4", "0-7", "0,4"]
    assert [irq.number for irq in irqs.unmovable(node.platform())] == [25]
    assert node.apply()[0] == []
    node.reboot()
    assert irqs.unmovable(node.platform()) == []


@pytest.fixture
def kernel_answers(monkeypatch):
    """A stand-in for write_irq_affinity() in kernel/irq/proc.c. Returns the masks that it set.

    It refuses a managed IRQ before it reads the mask, and finds all but a list of CPUs
    invalid. An old kernel takes an empty list as a request to choose the CPUs itself.
    """
    write, masks_set = os.write, []

    def with_managed(number, code):
        def answer(descriptor, mask):
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            if not path.endswith("smp_affinity_list"):
                return write(descriptor, mask)
            if f"/irq/{number}/" in path or not re.fullmatch(rb"[\d,\s-]*", mask):
                raise OSError(code if f"/irq/{number}/" in path else errno.EINVAL, "refused")
            masks_set.append(mask)
            return len(mask)

        monkeypatch.setattr(os, "write", answer)
        return masks_set

    return with_managed


@pytest.mark.parametrize("code", [errno.EIO, errno.EPERM])
def test_the_kernel_is_asked_which_irqs_it_manages_and_none_is_moved(node, kernel_answers, code):
    node.path("/proc/irq/26/smp_affinity_list").chmod(0o444)
    masks_set = kernel_answers(25, code)
    assert irq_affinity.managed_irqs(str(node.root)) == [25, 26]
    assert (masks_set, affinities(node)) == ([], ["0-7"] * 3)


def test_only_a_snapshot_for_the_knobs_asks_the_kernel(node, monkeypatch):
    monkeypatch.setattr(live, "collect", lambda *_: node.platform().snapshot)
    monkeypatch.setattr(live, "managed_irqs", lambda: [25])
    monkeypatch.setattr(files, "mount_of", lambda folder: ["proc", "proc"])
    assert live.read_snapshot(reads_for()).facts["managed_irqs"] == [25]
    assert "managed_irqs" not in live.read_snapshot(Reads()).facts


@pytest.mark.parametrize(
    ("name", "managed", "failed"), [("virtio2-request", [25], 0), ("nvme0q1", [], 2)]
)
def test_the_kernels_answer_and_not_its_name_excuses_an_irq(node, name, managed, failed):
    host = StandInHost.tuned(node)
    node.write("/proc/interrupts", node.read("/proc/interrupts").replace("eth25", name))
    node.write("/proc/irq/25/smp_affinity_list", "3\n")
    host.answers[live.snapshot] = host._snapshot({})
    host.answers[live.snapshot]["facts"]["managed_irqs"] = managed
    assert len(host.failures("-k", "irqs_are_on_housekeeping or matches_its_plan")) == failed


def test_enospc_is_explained_as_out_of_vectors(node, kernel_refuses_irq_25):
    kernel_refuses_irq_25(errno.ENOSPC)
    with pytest.raises(
        NodetuneError, match=r"out of interrupt vectors.*irq/25.*housekeeping_cores"
    ):
        node.apply()
    assert affinities(node) == ["0,4", "0-7", "0,4"]


@pytest.mark.parametrize("existing", ["IRQBALANCE_BANNED_CPUS=01", "IRQBALANCE_BANNED_CPULIST='0'"])
def test_both_of_irqbalances_variables_get_one_ban(node, existing):
    node.write(IRQBALANCE, f"{existing}\n")
    assert "restart irqbalance.service" in node.apply()[0]
    assert envfile.parse(node.read(IRQBALANCE)) == {
        "IRQBALANCE_BANNED_CPUS": "000000ef",
        "IRQBALANCE_BANNED_CPULIST": "0-3,5-7",
    }
    assert node.apply()[0] == []
    assert "restart irqbalance.service" in node.rollback()[0]
    assert node.read(IRQBALANCE) == f"{existing}\n"


def test_irqs_that_come_later_default_to_housekeeping(node):
    node.apply()
    assert node.read(irqs.DEFAULT_AFFINITY).strip() == "00000011"


def test_an_irq_stays_on_its_devices_numa_node(node):
    node.write("/proc/irq/25/node", "1\n")
    node.apply(cpus={"housekeeping": "0,2,4,6"})
    assert affinities(node) == ["0,2,4,6", "2,6", "0,2,4,6"]


def test_rollback_puts_irqs_back_only_within_the_boot_that_moved_them(node):
    node.apply()
    node.rollback()
    assert affinities(node) == ["0-7"] * 3
    node.apply()
    node.reboot()
    node.rollback()
    assert affinities(node) == ["0,4"] * 3
