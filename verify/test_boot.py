"""Kernel arguments, in this boot and the next."""

import pytest

from nodetune.model import paths
from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import InputError
from nodetune.model.plan import HUGE_PAGE_KIB
from nodetune.node.knobs.boot.loaders import boot_loader
from nodetune.node.linux import cmdline

NOHZ_FULL = "/sys/devices/system/cpu/nohz_full"
HUGE_PAGES = "/sys/kernel/mm/hugepages/hugepages-{}kB/nr_hugepages"


@pytest.mark.needs_applied("boot_args")
def test_no_reboot_is_pending(context, not_deferred, arguments_loaded):
    """The running kernel has the plan's arguments.

    Fix: Run `nodetune apply --reboot` with the node's profile; after a failed trial boot, fix the
    profile first.
    """
    node = context.node
    context.read("/proc/cmdline")
    if arguments_loaded:
        return
    assert cmdline.FALLBACK_MARKER not in node.kernel_args, (
        "the node did not come up with the new kernel arguments, and is back on the old ones"
    )
    rebooted_for_them = context.plan.profile.first_boot == "reboot"
    assert not (rebooted_for_them and paths.ARGUMENTS_DUE in node.snapshot.files), (
        "the kernel arguments did not take at its first boot, and it will not reboot for them "
        "again; see `journalctl -u nodetune-first-boot`, and check that it boots from its own /boot"
    )
    running = cmdline.split_ours(" ".join(node.kernel_args))[0] or "none of our arguments"
    planned = " ".join(context.plan.kernel_args) or "none"
    pytest.fail(f"the kernel runs with {running}, and the plan has {planned}", pytrace=False)


def test_next_boot_keeps_the_kernel_arguments(context, not_deferred, arguments_due, expect_none):
    """The default boot entry has the plan's arguments, and no later drop-in would lose them.

    Fix: Run `nodetune apply` with the node's profile.
    """
    if not arguments_due:
        pytest.skip("the profile has no kernel arguments")
    loader = boot_loader(context.node)
    expect_none(loader.problems(arguments_due))
    try:
        words = loader.next_arguments()
    except InputError as error:
        pytest.fail(str(error), pytrace=False)
    found = cmdline.split_ours(" ".join(words))[0] or "none of our arguments"
    assert cmdline.carries(words, arguments_due), f"the default boot entry has {found}"


@pytest.mark.needs_applied("boot_args")
def test_isolated_cpus_are_nohz_full(partitioned, not_deferred):
    """The kernel can stop the timer tick on the isolated CPUs.

    Fix: Run `nodetune apply --reboot` with the node's profile.
    """
    if not partitioned.plan.profile.cpus.nohz_full:
        pytest.skip("the profile leaves the tick running")
    node, plan = partitioned.node, partitioned.plan
    if not plan.nohz_full:
        assert not plan.profile.cpus.asks_for_nohz_full, plan.warnings[0]
        assert NOHZ_FULL not in node.snapshot.files, "the plan is for a kernel without nohz_full"
        pytest.skip(plan.warnings[0])
    assert NOHZ_FULL in node.snapshot.files, f"cannot read {NOHZ_FULL}"
    tickless = CpuSet.parse(node.snapshot.value(NOHZ_FULL))
    missing = partitioned.plan.isolated - tickless - CpuSet.of([node.machine.online.first])
    assert not missing, f"the kernel has not made CPUs {missing} nohz_full"


@pytest.mark.needs_applied("boot_args")
def test_huge_pages_are_reserved(context, expect_none):
    """The kernel reserved as many huge pages as the profile asks for.

    Fix: Ask for fewer, or reboot.
    """
    wanted = {HUGE_PAGE_KIB[size]: count for size, count in context.plan.huge_pages.items()}
    if not wanted:
        pytest.skip("the profile asks for none")
    have = {size: int(context.read(HUGE_PAGES.format(size))) for size in wanted}
    expect_none(
        f"the kernel has {have[size]} pages of {size >> 10} MiB, and the plan {count}"
        for size, count in wanted.items()
        if have[size] < count
    )
