"""Sets the kernel arguments, including those for huge pages."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace

from nodetune.model.changes import Change, Reboot
from nodetune.model.errors import InputError
from nodetune.model.plan import HUGE_PAGE_KIB, Plan
from nodetune.model.profile import Profile
from nodetune.node.knobs.boot import loaders, trial_boot
from nodetune.node.knobs.boot.loader import NoTrial
from nodetune.node.knobs.boot.loaders import boot_loader
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.linux import cmdline
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform
from nodetune.planning import kernel_args

_HUGE_PAGES = "/sys/kernel/mm/hugepages"
_CPU = "/sys/devices/system/cpu"
_MAX_COMMAND_LINE = 2047
_MOST_MEMORY_IN_HUGE_PAGES = 0.8


def wanted_words(desired: DesiredState) -> list[str]:
    plan = desired.plan
    return cmdline.marked(plan.isolation_args, plan.extra_args) if plan else []


def huge_pages(plan: Plan) -> dict[int, int]:
    """Return the number of huge pages that the plan wants, by their size in KiB."""
    return {HUGE_PAGE_KIB[size]: count for size, count in plan.huge_pages.items()}


def huge_pages_path(size_kib: int) -> str:
    return f"{_HUGE_PAGES}/hugepages-{size_kib}kB/nr_hugepages"


def other_arguments(node: Platform) -> str:
    """Return the arguments that are not ours, of the running kernel or an image's default entry."""
    words = node.kernel_args
    if node.is_image:
        with contextlib.suppress(InputError):  # the boot loader's problems say why
            words = boot_loader(node).next_arguments()
    return cmdline.split_ours(" ".join(words))[1]


def entry_conflicts(image: Platform, plan: Plan) -> list[str]:
    """Name the arguments that undo the tuning, in each entry that an image can start."""
    try:
        entries = boot_loader(image).possible_arguments()
    except InputError:  # the boot loader's problems say why
        return []
    return [conflict for words in entries for conflict in _conflicts(words, plan.profile)]


def _conflicts(words: list[str], profile: Profile) -> list[str]:
    theirs = cmdline.all_words(cmdline.split_ours(" ".join(words))[1])
    # Of a repeated key the last counts, except that each cgroup_disable does.
    last = {word.partition("=")[0]: word for word in [*theirs, *profile.kernel.args]}
    in_effect = [w for w in theirs if w in last.values() or w.startswith("cgroup_disable=")]
    as_own = replace(profile, kernel=replace(profile.kernel, args=tuple(in_effect)))
    return [
        conflict.replace("kernel.args:", "the default boot entry's")
        for conflict in kernel_args.profile_conflicts(as_own)
    ]


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    wanted = wanted_words(desired)
    entries = boot_loader(node).changes(wanted)
    # The fallback entry is written before the others change, and removed after they are safe.
    if cmdline.carries(node.kernel_args, wanted):
        if wanted and trial_boot.is_open(node):
            return [*entries, trial_boot.END]
        return [*entries, *trial_boot.uninstall(node)]
    if not wanted:
        return [*entries, *trial_boot.uninstall(node), Reboot("to drop the kernel arguments")]
    reason = "to load the kernel arguments"
    try:
        return [*trial_boot.install(node, wanted), *entries, Reboot(reason)]
    except NoTrial as why_not:
        reboot = Reboot(f"{reason} (with no trial boot, since {why_not})")
        return [*trial_boot.uninstall(node), *entries, reboot]


def problems(node: Platform, desired: DesiredState) -> list[str]:
    plan, wanted = desired.plan, wanted_words(desired)
    if not (plan and wanted):
        return []
    found = boot_loader(node).problems(wanted)
    if not node.runs_only_slurm:
        found += kernel_args.pod_conflicts(plan.profile)
    if desired.partition and plan.profile.cpus.asks_for_nohz_full and not node.can_stop_the_tick:
        found.append(
            "nohz_full is unsupported: this kernel was built without CONFIG_NO_HZ_FULL; "
            "remove cpus.nohz_full from the profile, or set it to false"
        )
    others = other_arguments(node)
    if len(" ".join([others, *wanted, cmdline.TRIAL_WORDS])) > _MAX_COMMAND_LINE:
        found.append(
            f"the kernel command line would pass {_MAX_COMMAND_LINE} characters; "
            "choose housekeeping CPUs in fewer ranges, or fewer kernel.args"
        )
    if plan.huge_pages and re.search(r"\bhugepages=", others):
        found.append("the kernel command line already has hugepages=; remove that, or ours")
    if node.is_image:
        return found + kernel_args.profile_conflicts(plan.profile)
    found += fallback_problems(node, desired)
    found += kernel_args.conflicts(node.machine, plan.profile, node.kernel_args)
    return found + _huge_page_problems(node, huge_pages(plan))


def fallback_problems(node: Platform, desired: DesiredState) -> list[str]:
    """Refuse to put untried arguments in the boot entries where there can be no trial boot."""
    wanted = wanted_words(desired)
    if not wanted or cmdline.carries(node.kernel_args, wanted):
        return []
    if desired.allow_no_fallback or trial_boot.is_switched_off(node):
        return []
    try:
        if not cmdline.carries(boot_loader(node).next_arguments(), wanted):
            trial_boot.install(node, wanted)
    except InputError:  # the boot loader's problems say why
        return []
    except NoTrial as why_not:
        return [
            f"the new kernel arguments would have no fallback, since {why_not}; if you can reach "
            "the node's console, pass --allow-no-fallback or set nodetune_allow_no_fallback = True"
        ]
    return []


def _huge_page_problems(node: Platform, pages: dict[int, int]) -> list[str]:
    found = [
        f"this machine has no huge pages of {size >> 10} MiB"
        for size in pages
        if huge_pages_path(size) not in node.snapshot.files
    ]
    asked = sum(size * count for size, count in pages.items())
    if node.memory_kib and asked > _MOST_MEMORY_IN_HUGE_PAGES * node.memory_kib:
        found.append(
            f"huge pages would take {asked >> 10} MiB of {node.memory_kib >> 10} MiB; "
            f"ask for at most {_MOST_MEMORY_IN_HUGE_PAGES:.0%} of memory"
        )
    return found


_FILES = [f"{_CPU}/nohz_full", f"{_CPU}/isolated", f"{_HUGE_PAGES}/*/nr_hugepages"]
_READS = Reads.union([loaders.READS, trial_boot.READS, Reads(files=_FILES)])
KNOB = Knob("boot_args", "Kernel arguments", changes, problems, reads=_READS)
