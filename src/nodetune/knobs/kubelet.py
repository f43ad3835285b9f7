"""The kubelet's static CPU manager, and the checkpoint that must agree with it."""

from __future__ import annotations

from typing import Any

import yaml

from nodetune.knobs import units
from nodetune.knobs.claims import Claims
from nodetune.knobs.knob import Goal, Knob, render
from nodetune.knobs.syntax import FlagsInVariable
from nodetune.model import envfile
from nodetune.model.changes import Change, Remove, Restart
from nodetune.model.collect import KUBELET
from nodetune.model.kubelet import FLAG_OF_SETTING, OUR_DROP_IN, Kubelet
from nodetune.model.plan import Plan
from nodetune.model.platform import Platform
from nodetune.planning.advice import wants_topology_manager

_EXTRA_ARGS = "KUBELET_EXTRA_ARGS"
_EXTRA_ARGS_FILES = ("/etc/default/kubelet", "/etc/sysconfig/kubelet")
_FIRST_WITH_DROP_INS = (1, 30)
# The kubelet refuses each of these beside reservedSystemCPUs.
_RESERVED_CGROUPS = {
    "kubeReservedCgroup": "kube-reserved",
    "systemReservedCgroup": "system-reserved",
}


def changes(node: Platform, goal: Goal) -> list[Change]:
    kubelet, plan = node.kubelet, goal.partition
    claims = Claims(node, KNOB.name, syntax=FlagsInVariable(_EXTRA_ARGS))
    if kubelet is None:
        return claims.changes()
    ours: dict[str, Any] = {}
    if plan:
        text = _drop_in(node, kubelet, plan)
        ours = yaml.safe_load(text)
        claims.file(f"{kubelet.drop_in_folder}/{OUR_DROP_IN}", text)
        args_file = _extra_args_file(kubelet)
        if args_file and (args_file in claims.held or "config-dir" not in kubelet.flags):
            claims.keys(args_file, {"--config-dir": kubelet.drop_in_folder})
    found = claims.changes()
    if (plan or found) and not kubelet.checkpoint_fits(kubelet.settings(ours), node.machine.online):
        # First, because a kubelet starts under any settings when there is no checkpoint.
        path = kubelet.checkpoint_path
        found.insert(0, Remove(path, keep_as=f"{path}.nodetune-old"))
    in_use = node.is_running(KUBELET) or bool(node.running_pods)
    if node.is_stale(KUBELET) or (in_use and units.alters_files(found)):
        # The files wait with the restart. Written ahead of it, they would disagree with the
        # checkpoint, and the kubelet would not survive its next restart.
        return [Restart(KUBELET, "pods", while_stopped=found)]
    return found


def problems(node: Platform, goal: Goal) -> list[str]:
    kubelet, plan = node.kubelet, goal.partition
    if plan is None:
        return []
    if kubelet is None:
        return [f"there is no {KUBELET}; install the kubelet first (k3s and RKE2 are unsupported)"]
    found = []
    if kubelet.version is None:
        found.append("the kubelet's version is unknown: `kubelet --version` fails on the node")
    elif kubelet.version < _FIRST_WITH_DROP_INS:
        found.append("kubelet {}.{} reads no drop-ins; upgrade to 1.30".format(*kubelet.version))
    if "config-dir" not in kubelet.flags and not _extra_args_file(kubelet):
        found.append(
            f"the kubelet has no --config-dir, and takes no {_EXTRA_ARGS} from "
            f"{' or '.join(_EXTRA_ARGS_FILES)}; start it with --config-dir"
        )
    return found + _overruled(kubelet, yaml.safe_load(_drop_in(node, kubelet, plan)))


def _overruled(kubelet: Kubelet, ours: dict[str, Any]) -> list[str]:
    found = []
    settings = kubelet.settings(ours)
    for key, flag in FLAG_OF_SETTING.items():
        if key in ours and settings[key] != ours[key]:
            by = f"its flag --{flag}={settings[key]}"
            if flag not in kubelet.flags:
                by = f"a later drop-in in {kubelet.drop_in_folder}"
            found.append(f"the kubelet's {key} is overruled by {by}; remove that")
    for key, name in _RESERVED_CGROUPS.items():
        if key in ours and name in (settings.get("enforceNodeAllocatable") or []):
            found.append(
                f"the kubelet cannot reserve CPUs while it enforces {key}; "
                f"take {name} out of enforceNodeAllocatable"
            )
    return found


def _drop_in(node: Platform, kubelet: Kubelet, plan: Plan) -> str:
    theirs = kubelet.settings({})
    unset = theirs.get("topologyManagerPolicy") in (None, "")
    return render(
        "kubelet.conf",
        reserved=plan.housekeeping,
        topology_manager=unset and wants_topology_manager(node.machine),
        cleared=[key for key in _RESERVED_CGROUPS if theirs.get(key)],
    )


def _extra_args_file(kubelet: Kubelet) -> str | None:
    """The file from which the unit takes extra flags, where setting them there loses none."""
    service = kubelet.service
    files = [path for path in service.environment_files if path in _EXTRA_ARGS_FILES]
    if not files or f"${_EXTRA_ARGS}" not in service.exec_start.split():
        return None
    in_file = envfile.parse(kubelet.snapshot.files.get(files[-1], "")).get(_EXTRA_ARGS, "")
    return files[-1] if service.environment.get(_EXTRA_ARGS, "") == in_file else None


KNOB = Knob("kubelet", "kubelet CPU manager", changes, problems, at_boot=True)
