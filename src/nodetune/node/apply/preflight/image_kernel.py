"""Holds a profile against an image's kernel, by its release and the options it was built with.

A running node answers the same questions through /proc/sys and /sys, which an image lacks.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from nodetune.model.profile import Profile
from nodetune.node.knobs.boot import boot_args
from nodetune.node.platform import Platform

# By the release of Linux that first lacks them.
_REMOVED_SYSCTLS = {
    (4, 9): ["net.ipv4.netfilter.*", "net.ipv4.ip_conntrack_max"],
    (4, 12): ["net.ipv4.tcp_tw_recycle"],
    (4, 15): ["vm.nr_pdflush_threads"],
    (4, 16): ["vm.hugepages_treat_as_movable"],
    (4, 19): ["kernel.sched_time_avg_ms"],
    (5, 6): ["kernel.random.read_wakeup_threshold"],
    (5, 13): [
        "kernel.numa_balancing_scan_*",
        "kernel.sched_domain.*",
        "kernel.sched_latency_ns",
        "kernel.sched_migration_cost_ns",
        "kernel.sched_min_granularity_ns",
        "kernel.sched_nr_migrate",
        "kernel.sched_tunable_scaling",
        "kernel.sched_wakeup_granularity_ns",
    ],
    (5, 14): ["vm.block_dump", "vm.percpu_pagelist_fraction"],
    (6, 7): ["kernel.sched_child_runs_first"],
}
# The option that brings each sysctl, or each file of sysfs.
_OPTION_OF = {
    "kernel.hung_task_*": "DETECT_HUNG_TASK",
    "kernel.nmi_watchdog": "LOCKUP_DETECTOR",
    "kernel.numa_balancing*": "NUMA_BALANCING",
    "kernel.sched_autogroup_enabled": "SCHED_AUTOGROUP",
    "kernel.sched_schedstats": "SCHEDSTATS",
    "kernel.sched_util_clamp_*": "UCLAMP_TASK",
    "kernel.soft_watchdog": "LOCKUP_DETECTOR",
    "kernel.watchdog*": "LOCKUP_DETECTOR",
    "kernel.yama.*": "SECURITY_YAMA",
    "net.bridge.*": "BRIDGE_NETFILTER",
    "net.core.bpf_jit_*": "BPF_JIT",
    "net.core.busy_*": "NET_RX_BUSY_POLL",
    "net.ipv4.vs.*": "IP_VS",
    "net.ipv6.*": "IPV6",
    "net.mptcp.*": "MPTCP",
    "net.netfilter.nf_conntrack_*": "NF_CONNTRACK",
    "net.nf_conntrack_max": "NF_CONNTRACK",
    "net.sctp.*": "IP_SCTP",
    "sunrpc.*": "SUNRPC",
    "vm.compaction_proactiveness": "COMPACTION",
    "vm.nr_*hugepages*": "HUGETLBFS",
    "vm.zone_reclaim_mode": "NUMA",
    "/sys/devices/system/cpu/*cpufreq/*": "CPU_FREQ",
    "/sys/devices/system/cpu/*cpuidle/*": "CPU_IDLE",
    "/sys/devices/system/cpu/intel_pstate/*": "X86_INTEL_PSTATE",
    "/sys/kernel/debug/*": "DEBUG_FS",
    "/sys/kernel/mm/ksm/*": "KSM",
    "/sys/kernel/mm/lru_gen/*": "LRU_GEN",
    "/sys/kernel/mm/transparent_hugepage/*": "TRANSPARENT_HUGEPAGE",
    "/sys/module/zswap/*": "ZSWAP",
}
# These name an algorithm, whose option is the prefix and that name.
_OPTION_PREFIXES = {
    "net.core.default_qdisc": "NET_SCH_",
    "net.ipv4.tcp_congestion_control": "TCP_CONG_",
}
_CHOICES = {
    "/sys/kernel/mm/transparent_hugepage/enabled": ["always", "madvise", "never"],
    "/sys/kernel/mm/transparent_hugepage/defrag": [
        "always", "defer", "defer+madvise", "madvise", "never",
    ],
}  # fmt: skip
_GOVERNORS = ("performance", "powersave", "userspace", "ondemand", "conservative", "schedutil")
_GENERATED = "Automatically generated file"


def problems(image: Platform, profile: Profile) -> list[str]:
    kernel = f"Linux {image.kernel_release}" if image.kernel_release else "the image's kernel"
    lacking = [
        f"{kernel} was built without CONFIG_{option}, so it has no {what}"
        for what, option in _needed_options(image, profile)
        if _lacks(image, option)
    ]
    return [*lacking, *(f"{kernel} {refusal}" for refusal in _refusals(image, profile))]


def left_to_the_first_boot(profile: Profile) -> list[str]:
    """Return the keys that only a running kernel and its hardware can accept for certain."""
    others = {
        "power.governor": profile.power.governor,
        "kernel.hugepages_2m": profile.kernel.hugepages_2m or None,
        "kernel.hugepages_1g": profile.kernel.hugepages_1g or None,
        "gpu.persistence_mode": profile.gpu.persistence_mode,
    }
    given = [key for key, value in others.items() if value is not None]
    return [*profile.kernel.sysctls, *profile.kernel.sysfs, *given]


def _needed_options(image: Platform, profile: Profile) -> Iterator[tuple[str, str]]:
    """Yield each thing that the profile needs of the kernel, and the option that brings it."""
    kernel, governor = profile.kernel, profile.power.governor
    yield "cpuset controller", "CPUSETS"
    yield "cpu controller", "FAIR_GROUP_SCHED"
    if kernel.hugepages_2m or kernel.hugepages_1g:
        yield "huge pages", "HUGETLBFS"
    if profile.power.max_wake_latency_us is not None:
        yield "limit for power.max_wake_latency_us", "PM"
    if governor:
        yield f"governor {governor}", "CPU_FREQ"
        # These drivers have two governors of their own.
        has_own = any(_option(image, f"X86_{maker}_PSTATE") == "y" for maker in ("INTEL", "AMD"))
        if governor in _GOVERNORS and not (has_own and governor in _GOVERNORS[:2]):
            yield f"governor {governor}", _option_of(governor)
    for name, value in {**kernel.sysctls, **kernel.sysfs}.items():
        for pattern, option in _OPTION_OF.items():
            if fnmatchcase(name, pattern):
                yield name, option
        # One that no option names is always there, as reno is, or comes from another's module.
        if name in _OPTION_PREFIXES and _option(image, _OPTION_PREFIXES[name] + value.upper()):
            yield f"{value} for {name}", _OPTION_PREFIXES[name] + value.upper()


def _refusals(image: Platform, profile: Profile) -> Iterator[str]:
    kernel, governor = profile.kernel, profile.power.governor
    arguments = [*boot_args.other_arguments(image).split(), *kernel.args]
    for name in kernel.sysctls:
        if removal := _removal(image, name):
            yield f"has no sysctl {name}, which Linux {removal} removed; take it out of the profile"
        if name.startswith("net.ipv6.") and "ipv6.disable=1" in arguments:
            yield f"has no sysctl {name} under the argument ipv6.disable=1; remove one of the two"
    for path, choices in _CHOICES.items():
        if (value := kernel.sysfs.get(path)) and value not in choices:
            yield f"does not take {value} for {path}; choose from {', '.join(choices)}"
    if kernel.hugepages_1g and _option(image, "ARM64_64K_PAGES") == "y":
        yield "has pages of 64 KiB, and so no huge pages of 1G; unset kernel.hugepages_1g"
    if governor and governor not in _GOVERNORS and not _option(image, _option_of(governor)):
        yield f"has no governor {governor}; choose from {', '.join(_GOVERNORS)}"


def _option_of(governor: str) -> str:
    return f"CPU_FREQ_GOV_{governor.upper()}"


def _removal(image: Platform, name: str) -> str | None:
    """Return the release that removed a sysctl, if the image's is no older."""
    # One that is yet to be installed will be at least the oldest that nodetune takes.
    version = image.kernel_version or (5, 14)
    for (major, minor), patterns in _REMOVED_SYSCTLS.items():
        if version >= (major, minor) and any(fnmatchcase(name, each) for each in patterns):
            return f"{major}.{minor}"
    return None


def _option(image: Platform, name: str) -> str | None:
    """Return an option's value, "n" if it is not set, or None if the configuration omits it."""
    name = re.escape(name)
    found = re.search(rf"(?m)^CONFIG_{name}=(.*)|^# CONFIG_{name} is not set", image.kernel_config)
    return (found[1] or "n") if found else None


def _lacks(image: Platform, name: str) -> bool:
    value = _option(image, name)
    # Kconfig's own output omits an option only where one that it depends on is off.
    return value == "n" or (value is None and _GENERATED in image.kernel_config)
