"""Kernel arguments, in this boot and the next."""

import pytest

from nodetune.model import cmdline
from nodetune.model.changes import Reboot
from nodetune.model.collect import GRUB_CONFIG
from nodetune.model.cpuset import CpuSet


def test_no_reboot_is_pending(examination):
    pending = [change for change in examination.drift("boot_args") if isinstance(change, Reboot)]
    running = " ".join(cmdline.owned(examination.node.kernel_args)) or "none of our arguments"
    planned = " ".join(examination.plan.kernel_args) or "none"
    assert not pending, f"the kernel runs with {running}, and the plan has {planned}"


def test_next_boot_keeps_the_kernel_arguments(partitioned, expect_none):
    drift = [change for change in partitioned.drift("boot_args") if not isinstance(change, Reboot)]
    expect_none([*(f"needs: {change}" for change in drift), *partitioned.problems("boot_args")])
    first = cmdline.grub_first_entry(partitioned.node.snapshot.files[GRUB_CONFIG])
    assert cmdline.owned(first) == partitioned.plan.kernel_args, "GRUB's first entry lacks them"


def test_isolated_cpus_are_nohz_full(partitioned):
    if not partitioned.plan.profile.cpus.nohz_full:
        pytest.skip("the profile leaves the tick running")
    node = partitioned.node
    tickless = CpuSet.parse(node.snapshot.value("/sys/devices/system/cpu/nohz_full"))
    missing = partitioned.plan.isolated - tickless - CpuSet.of([node.machine.online.first])
    assert not missing, f"the kernel has not made CPUs {missing} nohz_full"
