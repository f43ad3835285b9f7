"""Decides what a capture stores, and a report shows, of kernel arguments and kubelet settings.

Any of them can hold a secret, so only the values that are listed here as safe are kept. Another
value becomes a digest, under a key that ends with the process. That tells which nodes of one run
differ, and confirms no guess at the value.
"""

import hmac
import re
import secrets
from collections.abc import Callable, Iterable
from typing import NamedTuple

KERNEL_ARGS, KUBELET_SETTINGS = "kernel.args", "kubelet.settings"
SET = "set"

# Each node has its own, so these are left out.
_OWN_NAMES = re.compile(
    r"BOOT_IMAGE|BOOTIF|initrd|(ostree|root|resume|resume_offset|ip|ds|url|rd\.(luks|md|lvm)\..*)$"
    r"|nodetune\.extra|asset([._]?tag)?$"
    r"|.*(hostname|machine.?id|providerID|[aA]ddress$|node-?ip|serial|uuid|podCIDR)",
    re.IGNORECASE,
)
# Each node may have its own credential or address, so all that counts is whether it is set.
_CREDENTIALS = re.compile("passw|secret|token|credential|[._]key$|URLHeader", re.IGNORECASE)
_OWN_VALUES = re.compile(
    r"://|[0-9a-f]{8}-[0-9a-f]{4}|[0-9a-f]{32}|(?<![\w:])([0-9a-f]{2}[:-]){5}|(\d{1,3}\.){3}\d",
    re.IGNORECASE,
)
# With `_` for `-`, which the kernel takes alike.
_TUNING_ARGUMENTS = re.compile(
    r"isolcpus|nohz|nohz_full|rcu_nocbs|rcu_nocb_poll|irqaffinity|threadirqs|skew_tick|preempt"
    r"|(rcupdate|rcutree|workqueue)\.\w+|nosmt|smt|maxcpus|nr_cpus|idle|cpuidle\.\w+"
    r"|(intel_idle|processor)\.max_cstate|(intel|amd)_pstate|cpufreq\.\w+|clocksource|tsc"
    r"|(default_)?hugepagesz|hugepages|hugetlb_\w+|transparent_hugepage\w*|numa|numa_balancing"
    r"|mem|crashkernel|swiotlb|zswap\.\w+|init_on_(alloc|free)|memhp_default_state"
    r"|((intel|amd)_)?iommu(\.\w+)?|pci|pcie_\w+|acpi|nvme(_core)?\.\w+"
    r"|mitigations|pti|spectre_\w+|spec_\w+|l1tf|mds|retbleed|tsx|split_lock_detect|mce"
    r"|audit|selinux|enforcing|apparmor|lsm|lockdown|psi|nmi_watchdog|panic|loglevel|console"
    r"|cgroup_(enable|disable|no_v1)|systemd\.(unified_cgroup_hierarchy|cpu_affinity)"
    r"|net\.ifnames|biosdevname|(module_|modprobe\.|rd\.driver\.)blacklist|sysctl\.vm\.\w+"
    r"|(nvidia|nvidia_drm|nvidia_uvm|nouveau|amdgpu|mlx5_core)\.\w+"
)
_TUNING_SETTINGS = re.compile(
    r"(cpuManager|memoryManager|topologyManager|eviction|kubeReserved|systemReserved|qosReserved"
    r"|cpuCFSQuota|memorySwap|cgroup)[\w.-]*|reservedSystemCPUs|reservedMemory"
    r"|enforceNodeAllocatable|kubeletCgroups|systemCgroups|hairpinMode|authorization\.mode"
)
# The kubelet's settings are typed, and none of its secrets is a switch, a quantity or a duration.
_PLAIN_SETTING = re.compile(r"true|false|null|-?[\d.]+([kmKMGT%]|[KMGT]i)?|([\d.]+(h|m|m?s))+")
_IS_SAFE: dict[str, Callable[[str, str], object]] = {
    KERNEL_ARGS: lambda name, value: _TUNING_ARGUMENTS.fullmatch(name),
    KUBELET_SETTINGS: lambda name, value: (
        _TUNING_SETTINGS.fullmatch(name) or _PLAIN_SETTING.fullmatch(value)
    ),
}
TABLES = tuple(_IS_SAFE)

_NAME = re.compile(r"[\w./-]{1,100}")
_NAMELESS = "(other)"
_KEY, _RUN = secrets.token_bytes(32), secrets.token_hex(4)
_HIDDEN = re.compile(r"hidden:([0-9a-f]{8}):([0-9a-f]{12})")


class Hidden(NamedTuple):
    run: str  # only the digests of one run can be compared
    digest: str


def hidden(value: object) -> Hidden | None:
    """Return what a value that `shareable` has hidden consists of, or None for any other."""
    match = _HIDDEN.fullmatch(value) if isinstance(value, str) else None
    return Hidden(*match.groups()) if match else None


def shareable(
    table: str, entries: Iterable[tuple[str, str]], *, stored: bool = False
) -> dict[str, str]:
    """Return a table without its identifiers, and with every value that is not safe hidden.

    `stored` entries come from a capture, whose release may have hidden fewer of them.
    """
    kept: dict[str, str] = {}
    for name, value in entries:
        if _OWN_NAMES.match(name) or _OWN_VALUES.search(name):
            continue
        if not (_NAME.fullmatch(name) or name == _NAMELESS):
            kept[_NAMELESS] = _hide(f"{kept.get(_NAMELESS, '')} {name}={value}")
        elif stored and (value == SET or hidden(value)):
            kept[name] = value
        elif _CREDENTIALS.search(name) or _OWN_VALUES.search(value):
            kept[name] = SET
        else:
            kept[name] = value if _IS_SAFE[table](name, value) else _hide(value)
    return kept


def _hide(value: str) -> str:
    digest = hmac.digest(_KEY, value.encode(errors="backslashreplace"), "sha256")
    return f"hidden:{_RUN}:{digest.hex()[:12]}"
