"""What a profile's own kernel arguments do to the machine that is planned for.

`nosmt` is planned for. An argument whose effect depends on the kernel, the firmware or the
processor is refused until the node has booted with it, and its effect can be seen.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import InputError
from nodetune.model.machine import Machine
from nodetune.model.profile import Profile

# Matched against a word in which the key's dashes are underscores, as the kernel reads it.
_NO_SMT = r"nosmt(=.*)?"
_NO_SMT_IF_VULNERABLE = r"\w+=(.*,)?nosmt(,.*)?|l1tf=full(,force)?"
_CPU_LIMIT = r"(?:maxcpus|nr_cpus|possible_cpus)=(.*)"
_ONE_CPU = r"nosmp|nolapic|acpi=off"
_NO_NUMA, _FAKE_NUMA = r"numa=off", r"numa=fake=.*"
_NO_TICKLESS = r"nohz=(off|0|no?)"
_NO_CGROUPS = (
    r"cgroup_disable=(.*,)?cpu(set)?(,.*)?|systemd\.unified_cgroup_hierarchy=(0|no?|f|false|off)"
)
_NO_POD_CONTROLLER = r"cgroup_disable=(.*,)?(memory|pids)(,.*)?"
_CHANGES_THE_MACHINE = "|".join(
    [_NO_SMT, _NO_SMT_IF_VULNERABLE, _CPU_LIMIT, _ONE_CPU, _NO_NUMA, _FAKE_NUMA]
)
_BOOT_FIRST = "boot the node with it first (cpus.partition = false does that), then plan"


def after_boot(machine: Machine, profile: Profile) -> Machine:
    """Return the machine as it will be once it has booted with the profile's arguments."""
    # Only recent Arm kernels know nosmt.
    if machine.is_arm or not any(_match(_NO_SMT, word) for word in profile.kernel.args):
        return machine
    return machine.with_only(CpuSet.of(core.cpus.first for core in machine.cores))


def conflicts(machine: Machine, profile: Profile, running: Sequence[str] = ()) -> list[str]:
    """Return a line for each argument that rules out a plan. `running` is the node's own line."""
    machine = after_boot(machine, profile)
    new = [word for word in profile.kernel.args if profile.cpus.partition and word not in running]
    unknown = _refusals({word: _unknown_effect(word, machine) for word in new})
    return profile_conflicts(profile) + unknown


def profile_conflicts(profile: Profile) -> list[str]:
    """Return the conflicts that hold on any hardware."""
    return _refusals({word: _defeats_tuning(word, profile) for word in profile.kernel.args})


def pod_conflicts(profile: Profile) -> list[str]:
    """Return the conflicts on a node with a kubelet, which could then start no container."""
    why = "takes away a cgroup controller that pods need; remove it"
    return _refusals({w: why for w in profile.kernel.args if _match(_NO_POD_CONTROLLER, w)})


def require_no_conflicts(machine: Machine, profile: Profile) -> None:
    if found := conflicts(machine, profile):
        raise InputError("\n".join(found))


def dropped(before: Profile, after: Profile, running: Sequence[str]) -> list[str]:
    """Return the running arguments that affect CPUs or NUMA, and that the new profile removes."""
    return [
        word
        for word in before.kernel.args
        if word in running and word not in after.kernel.args and _match(_CHANGES_THE_MACHINE, word)
    ]


def _refusals(reasons: dict[str, str | None]) -> list[str]:
    return [f"kernel.args: {word} {why}" for word, why in reasons.items() if why]


def _defeats_tuning(word: str, profile: Profile) -> str | None:
    cpus = profile.cpus
    if _match(_NO_TICKLESS, word) and cpus.partition and cpus.nohz_full:
        return "keeps the tick running on every CPU; remove it, or set cpus.nohz_full = false"
    if _match(_NO_CGROUPS, word):
        return "takes away cgroup v2's cpu or cpuset controller, which nodetune needs; remove it"
    return None


def _unknown_effect(word: str, machine: Machine) -> str | None:
    has_smt = len(machine.online) > len(machine.cores)
    if has_smt and _match(_NO_SMT, word):
        return f"turns SMT off on only some Arm kernels; {_BOOT_FIRST}"
    if has_smt and _match(_NO_SMT_IF_VULNERABLE, word):
        return f"turns SMT off only on vulnerable processors; add nosmt, or {_BOOT_FIRST}"
    limit = _match(_CPU_LIMIT, word)
    if _match(_ONE_CPU, word) or (limit and _number(limit[1]) <= machine.online.last):
        return f"can take away some of the CPUs {machine.online}; {_BOOT_FIRST}"
    if _match(_FAKE_NUMA, word) or (_match(_NO_NUMA, word) and len(machine.numa_nodes) > 1):
        return f"changes the NUMA nodes; {_BOOT_FIRST}"
    return None


def _match(pattern: str, word: str) -> re.Match[str] | None:
    key, equals, value = word.partition("=")
    return re.fullmatch(pattern, key.replace("-", "_") + equals + value)


def _number(text: str) -> int:
    """Parse a number as the kernel does, with a leading 0 for octal. Anything else is 0."""
    try:
        return int(text, 8 if re.fullmatch("0[0-9]+", text) else 0)
    except ValueError:
        return 0
