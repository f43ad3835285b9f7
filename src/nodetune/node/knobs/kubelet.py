"""Configures the kubelet's static CPU manager, and moves aside a checkpoint that disagrees."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from nodetune.files.rendering import render
from nodetune.model import paths
from nodetune.model.changes import Change, Disturbs, Remove, Restart, Write
from nodetune.model.plan import Plan
from nodetune.node.knobs import kubelet_backup, kubelet_validation, migration, units
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.knobs.syntax import FlagsInVariable
from nodetune.node.kubelet.config import Kubelet
from nodetune.node.kubelet.flags import FLAG_OF_SETTING, TABLES, as_flags
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform
from nodetune.node.pods.gpu_hook import KEEP_ACCESS

_DROP_IN = "90-nodetune.conf"
_FIRST_WITH_DROP_INS = (1, 30)


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    kubelet, plan = node.kubelet, desired.partition
    found = _file_changes(node, plan)
    if kubelet is None:
        return found
    must_fit = (plan or found) and kubelet.checkpoint_path in node.snapshot.files
    if must_fit and not _after(node, found).checkpoint_fits(node.machine.online):
        # First, because a kubelet starts under any settings when there is no checkpoint.
        path = kubelet.checkpoint_path
        found.insert(0, Remove(path, keep_as=f"{path}.nodetune-old"))
    if found and not _after(node, found).memory_checkpoint_fits():
        found.insert(0, Remove(kubelet.memory_checkpoint_path))
    unit, saved = node.flavour.unit, kubelet_backup.save(node, desired, found)
    in_use = node.is_running(unit) or bool(node.work.pods)
    restarting = node.is_stale(unit) or (in_use and units.alters_files(found))
    # The files wait with the restart. Written ahead of it, they would disagree with the
    # checkpoint, and the kubelet would not survive its next restart.
    if restarting:
        found = [Restart(unit, Disturbs.CPUS, [*saved, *found])]
    else:
        found = [
            replace(change, needs_no_pods=True) if isinstance(change, (Write, Remove)) else change
            for change in [*saved, *found]
        ]
    return [
        *kubelet_backup.clear(node, desired),
        *found,
        *kubelet_backup.confirm(node, desired, restarting=restarting, saving=bool(saved)),
    ]


def problems(node: Platform, desired: DesiredState) -> list[str]:
    kubelet, plan = node.kubelet, desired.partition
    if plan is None or node.runs_only_slurm:
        return []
    if kubelet is None:
        return [
            "there is no kubelet.service, and neither k3s nor RKE2 is enabled; "
            "install the kubelet first, or unmask or enable its unit"
        ]
    # An image may get its kubelet only at its first boot.
    found = [] if node.is_image and not kubelet.version else _version_problems(kubelet)
    if unreachable := node.flavour.problems(kubelet, node.is_image):
        return [*found, *unreachable]
    if plan.profile.kubelet.config and node.flavour.configured_by_flags:
        return [*found, f"kubelet.config cannot be set on {node.flavour.name}, which uses flags"]
    before, after = (_after(node, _file_changes(node, wanted)) for wanted in (None, plan))
    return [
        *found,
        *_overruled(after, _wanted(node, plan)),
        *kubelet_validation.failures(before, after, None if node.is_image else node.machine),
        *_unsupported(after),
        *_gpus_at_risk(node, kubelet),
        *_other_cpu_manager(node),
    ]


def _file_changes(node: Platform, plan: Plan | None) -> list[Change]:
    kubelet, flavour = node.kubelet, node.flavour
    claims = Claims(node, KNOB.name, syntax=FlagsInVariable(flavour.args_variable))
    if not (kubelet and plan):
        return claims.changes()
    settings, args_file = _wanted(node, plan), kubelet.args_file
    if flavour.configured_by_flags and args_file:
        ours = {key: settings[key] for key in settings if key not in plan.profile.kubelet.config}
        claims.keys(args_file, as_flags(ours))
        return claims.changes()
    folder = kubelet.drop_in_folder
    claims.file(f"{folder}/{_DROP_IN}", render("kubelet.conf", settings=settings))
    if args_file and (args_file in claims.held or not kubelet.flags.get("config-dir")):
        claims.keys(args_file, {"--config-dir": folder})
    migration.leave_retired_files(claims)
    return claims.changes()


def _wanted(node: Platform, plan: Plan) -> dict[str, Any]:
    untuned = _after(node, _file_changes(node, None))
    existing, asked = untuned.with_drop_ins().settings(), plan.profile.kubelet
    wanted: dict[str, Any] = {
        "cpuManagerPolicy": "static",
        "reservedSystemCPUs": str(plan.housekeeping),
        # Even where they are unset: a join or an upgrade can bring them.
        **dict.fromkeys(kubelet_validation.RESERVED_CGROUPS, ""),
    }
    if asked.policy_options:
        others = existing.get("cpuManagerPolicyOptions") or {}
        wanted["cpuManagerPolicyOptions"] = others | dict.fromkeys(asked.policy_options, "true")
    if asked.topology_policy:
        wanted["topologyManagerPolicy"] = asked.topology_policy
    # A drop-in overrules the main file, so this default waits until that file is known.
    elif plan.topology_manager and not (
        existing.get("topologyManagerPolicy") or untuned.awaits_config
    ):
        wanted["topologyManagerPolicy"] = "best-effort"
    if not (node.flavour.join_sets_static_pod_path or existing.get("staticPodPath")):
        wanted["staticPodPath"] = paths.PROBE_MANIFESTS
    return {**wanted, **asked.config}


def _after(node: Platform, found: list[Change]) -> Kubelet:
    kubelet = node.after(found).kubelet
    assert kubelet
    return kubelet


def _version_problems(kubelet: Kubelet) -> list[str]:
    version = kubelet.version
    if version is None:
        return ["the kubelet's version is unknown: `kubelet --version` fails on the node"]
    if version >= _FIRST_WITH_DROP_INS or kubelet.flavour.configured_by_flags:
        return []
    return [
        "kubelet {}.{} reads no drop-ins; upgrade to {}.{}".format(*version, *_FIRST_WITH_DROP_INS)
    ]


def _overruled(kubelet: Kubelet, ours: dict[str, Any]) -> list[str]:
    if not (kubelet.flags.get("config-dir") or kubelet.flavour.configured_by_flags):
        variable, files = kubelet.flavour.args_variable, kubelet.service.environment_files
        return [
            f"the kubelet would not get --config-dir through {variable}; see {', '.join(files)}"
        ]
    found, settings = [], kubelet.settings()
    for key, value in ours.items():
        by_unread_flag = key not in FLAG_OF_SETTING and kubelet.flag_of(key)
        if by_unread_flag or not _includes(settings.get(key), value):
            entries = value if key in TABLES and isinstance(value, dict) else {}
            lost = (n for n in entries if not _includes(settings.get(key, {}).get(n), entries[n]))
            merges = key == "featureGates" or not kubelet.flag_of(key)
            by = kubelet.source(key, next(lost, "") if merges else "")
            by = f"a later drop-in, {by}" if by.startswith("/") else by
            found.append(f"the kubelet's {key} is overruled by {by}; remove that")
    return found


def _unsupported(kubelet: Kubelet) -> list[str]:
    settings = kubelet.settings()
    usual = {"cgroupRoot": ("", "/"), "cgroupsPerQOS": (True,)}
    return [
        f"this {key} is unsupported, since pods would count as host services; "
        f"remove it from {kubelet.source(key)}"
        for key, values in usual.items()
        if key in settings and settings[key] not in values
    ]


def _gpus_at_risk(node: Platform, kubelet: Kubelet) -> list[str]:
    """Refuse to turn on the static policy, whose updates of cpusets undo the legacy hook's work."""
    containers = node.snapshot.facts.get("legacy_gpu_hook")
    if not containers or kubelet.settings().get("cpuManagerPolicy") == "static":
        return []
    return [
        f"{', '.join(containers)} got GPUs from NVIDIA's legacy hook, and the static CPU manager "
        f"would take those away; {KEEP_ACCESS}, and recreate the pods"
    ]


def _other_cpu_manager(node: Platform) -> list[str]:
    """Refuse the static policy beside a driver that also hands out CPUs, and sets cpusets."""
    socket = node.snapshot.facts.get("dra_cpu_driver")
    if not socket:
        return []
    return [
        f"the DRA driver dra.cpu has registered with the kubelet ({socket}), and needs the CPU "
        "manager policy none, not static; remove the driver, or set cpus.partition = false"
    ]


def _includes(present: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict) and isinstance(present, dict):
        return all(_includes(present.get(key), value) for key, value in wanted.items())
    return bool(present == wanted)


_READS = Reads(files=[paths.KUBELET_BACKUP, paths.KUBELET_UNDONE])
KNOB = Knob("kubelet", "kubelet CPU manager", changes, problems, reads=_READS, at_boot=True)
