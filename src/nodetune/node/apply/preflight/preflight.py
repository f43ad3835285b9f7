"""Finds everything that would keep a plan from working on a node, before any change is made."""

from __future__ import annotations

import re

from nodetune.model import paths
from nodetune.model.changes import Change
from nodetune.model.errors import NodetuneError
from nodetune.model.plan import Plan
from nodetune.node.apply.preflight import capacity, provisioning
from nodetune.node.apply.scheduling import TUNING_ORDER
from nodetune.node.knobs import sysctls
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.linux import cmdline
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform

TUNED = "tuned.service"
READS = Reads(
    files=[
        "/sys/fs/cgroup/cgroup.controllers",
        "/etc/tuned/active_profile",
        *(
            f"{base}/tuned{folder}/*/tuned.conf"
            for base in ("/usr/lib", "/etc")
            for folder in ("", "/profiles")
        ),
    ],
    links=[
        paths.enabling_link(TUNED),
        f"{paths.UNIT_FOLDER}/nodetune-*",
        f"{paths.UNIT_FOLDER}/*.d/*nodetune*",
        "/etc/*.d/*nodetune*",
    ],
)
_OLDEST_KERNEL = (5, 15)
# TuneD's spellings of what our knobs set, besides the kernel arguments and sysctls themselves.
_TUNED_KEYS = ("isolated_cores", "banned_cpus", "default_irq_smp_affinity", "cpu_affinity")


def problems(node: Platform, desired: DesiredState) -> list[str]:
    if node.flavour.refusal:
        return [node.flavour.refusal]
    found = _system_problems(node)
    changes: list[Change] = []
    for knob in TUNING_ORDER:
        try:
            found += knob.problems(node, desired)
            changes += knob.changes(node, desired)
        except NodetuneError as error:
            found.append(f"{knob.title}: {error}")
    try:
        found += provisioning.problems(node, desired)
    except NodetuneError as error:
        if not any(str(error) in problem for problem in found):
            found.append(str(error))
    found += capacity.file_problems(node, changes)
    if desired.live_partition and not node.is_image:
        found += capacity.load_problems(node, desired.live_partition)
        found += capacity.irq_problems(node, desired.live_partition, changes)
    if desired.partition:
        found += _tuned_conflicts(node, desired.partition)
    return list(dict.fromkeys(found))


def _system_problems(node: Platform) -> list[str]:
    snapshot, found = node.snapshot, []
    release, version = node.kernel_release, node.kernel_version
    # RHEL 9 calls its kernel 5.14 and has what we need backported.
    if version and version < _OLDEST_KERNEL and ".el9" not in release:
        found.append(f"Linux {release} lacks cpu.idle; upgrade to 5.15 or later")
    if node.is_image:
        return found + [f"the image has no {name}" for name in snapshot.facts["lacks"]]
    processor = snapshot.facts.get("processor")
    if processor not in (None, "x86_64", "aarch64"):
        found.append(f"the processor {processor} is unsupported: nodetune knows x86-64 and Arm64")
    controllers = snapshot.value("/sys/fs/cgroup/cgroup.controllers").split()
    if not {"cpu", "cpuset"} <= set(controllers):
        found.append(
            "cgroup v2 with the cpu and cpuset controllers is not mounted; "
            "boot with systemd.unified_cgroup_hierarchy=1"
        )
    if not node.is_running("systemd-journald.service"):
        found.append("systemd is not running; nodetune works through its units")
    return found


def _tuned_conflicts(node: Platform, plan: Plan) -> list[str]:
    will_run = node.is_image and paths.enabling_link(TUNED) in node.snapshot.links
    if not (will_run or node.is_running(TUNED)):
        return []
    active = node.snapshot.value("/etc/tuned/active_profile")
    text = "\n".join(_tuned_profiles(node, active.split()))
    settings = dict(re.findall(r"(?m)^\s*([\w.]+)\s*=\s*(.*?)\s*$", text))
    keys = [key for key in cmdline.OWNED_KEYS if re.search(rf"(?m)^cmdline.*\b{key}=", text)]
    keys += [key for key in _TUNED_KEYS if key in settings]
    keys += [key for key, ours in sysctls.wanted(plan).items() if settings.get(key, ours) != ours]
    if not keys:
        return []
    return [
        f"TuneD is active with the profile {active}, which also sets {', '.join(keys)}; "
        "run `tuned-adm off`, or choose a profile that does not"
    ]


def _tuned_profiles(node: Platform, names: list[str]) -> list[str]:
    """Return the texts of TuneD's profiles and of those they include, the included first."""
    texts: list[str] = []
    queue = list(names)
    for name in queue:
        for path, text in node.snapshot.files.items():
            if path.endswith(f"/{name}/tuned.conf"):
                texts.insert(0, text)
                includes = " ".join(re.findall(r"(?m)^include\s*=(.*)", text))
                queue += [other for other in re.findall(r"[\w-]+", includes) if other not in queue]
    return texts
