"""What an image's kernel, kubelet, runtime and systemd will make of its files.

Each function reads the files as their owner does, and returns what will differ from the plan.
"""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from nodetune.model import paths
from nodetune.model.cpuset import CpuSet
from nodetune.model.plan import Plan
from nodetune.model.snapshot import Snapshot
from nodetune.node.knobs.boot.loaders import boot_loader
from nodetune.node.linux import cmdline, slurm, unit_files
from nodetune.node.linux.service import Service
from nodetune.node.linux.tree import Tree
from nodetune.node.platform import Platform
from nodetune.node.pods import container_units

_HOST_UNITS = ("init.scope", "system.slice", "user.slice", "later.slice")  # the last has no file
_POD_SLICES = ("-.slice", "kubepods.slice", "kubepods-burstable.slice", "kubepods-besteffort.slice")
_OWN_UNITS = (paths.APPLY_UNIT, paths.FIRST_BOOT_UNIT, *paths.SERVICES)
_DEFAULT_TARGET = "default.target"
_NO_SERVICES = ("rescue.target", "emergency.target", "basic.target")


def add_units(snapshot: Snapshot, tree: Tree) -> None:
    """Add everyone's files for the units that these functions read."""
    for name in unit_files.names(tree):
        if name.endswith(".slice") or (name.endswith(".service") and _names_a_slice(tree, name)):
            unit_files.collect(snapshot, tree, name)
    plan = Platform(snapshot).readable_plan
    unconfined = plan.profile.host.unconfined_units if plan else ()
    others = (*_OWN_UNITS, *unconfined, slurm.SCOPE, _DEFAULT_TARGET)
    for unit in (*_HOST_UNITS, *_POD_SLICES, *others):
        unit_files.collect(snapshot, tree, unit)


def _names_a_slice(tree: Tree, service: str) -> bool:
    return any(b"Slice" in (tree.read(path) or b"") for path in unit_files.own_paths(tree, service))


def kernel_faults(image: Platform, plan: Plan) -> Iterator[str]:
    """Raises InputError where the files do not tell which entry starts."""
    words = boot_loader(image).next_arguments()
    for word in plan.kernel_args:
        if word not in words:
            yield f"the default boot entry lacks {word}"
    owned = cmdline.owned(words) if plan.isolation_args else []
    for word in owned:
        if word not in plan.isolation_args or owned.count(word) > 1:
            yield f"the default boot entry also has {word}"


def kubelet_faults(image: Platform, plan: Plan) -> Iterator[str]:
    if image.kubelet is None:
        yield f"{image.flavour.unit} is missing or masked"
        return
    settings, asked = image.kubelet.settings(), plan.profile.kubelet
    due = {
        "cpuManagerPolicy": "static",
        "reservedSystemCPUs": str(plan.housekeeping),
        "cpuManagerPolicyOptions": dict.fromkeys(asked.policy_options, "true"),
        **({"topologyManagerPolicy": asked.topology_policy} if asked.topology_policy else {}),
        **asked.config,
    }
    for key, value in due.items():
        if not _includes(settings.get(key), value):
            got, source = settings.get(key) or "unset", image.kubelet.source(key)
            yield f"{key} will be {got}, not {value}, by {source}"
    for key in ("kubeReservedCgroup", "systemReservedCgroup"):
        if settings.get(key):
            yield f"it will exit on {key} beside reserved CPUs, by {image.kubelet.source(key)}"


def slice_faults(image: Platform, plan: Plan) -> Iterator[str]:
    with_work = {*image.slurm_slices, *container_units.names(image.snapshot)}
    for unit in sorted(_host_units(image.snapshot) - with_work):
        cpus, source = _allowed_cpus(image.snapshot, unit)
        if not (cpus and cpus <= plan.housekeeping):
            yield f"{unit} will have {f'the CPUs {cpus}' if cpus else 'every CPU'}{source}"
    jobs = (*image.slurm_slices, slurm.SLURMD, slurm.SCOPE) if image.slurm_slices else ()
    for unit in (*_POD_SLICES, *jobs):
        cpus, source = _allowed_cpus(image.snapshot, unit)
        if cpus and not plan.isolated <= cpus:
            yield f"{unit} will keep pods or jobs on the CPUs {cpus}{source}"
    for unit in plan.profile.host.unconfined_units:
        if _slice_of(image.snapshot, unit) not in (paths.UNCONFINED_SLICE, None):
            yield f"{unit} will not be in {paths.UNCONFINED_SLICE}, as host.unconfined_units asks"


def unit_faults(image: Platform, plan: Plan, kernel_words: list[str]) -> Iterator[str]:
    snapshot = image.snapshot
    named = [w.partition("=")[2] for w in kernel_words if w.startswith("systemd.unit=")]
    if (target := unit_files.real_name(snapshot, [_DEFAULT_TARGET, *named][-1])) in _NO_SERVICES:
        yield f"it boots into {target}, which starts no service"
    due = {
        paths.APPLY_UNIT: True,
        paths.AGENT_UNIT: plan.has_tiers,
        paths.FIRST_BOOT_UNIT: plan.profile.first_boot == "reboot",
    }
    enabled = {posixpath.basename(link) for link in snapshot.links if ".wants/" in link}
    for unit in (unit for unit in _OWN_UNITS if due.get(unit, unit in enabled)):
        service = Service.read(snapshot, unit)
        if service is None or f"systemd.mask={unit}" in kernel_words:
            yield f"{unit} is missing or masked"
        elif unit not in enabled:
            yield f"{unit} is not enabled"
        elif paths.PROGRAM not in service.argv:
            yield f"{unit} will not run {paths.PROGRAM}, by {service.unit_paths[-1]}"
        else:
            yield from _added_conditions(service)
    for unit in dict.fromkeys([image.flavour.unit, image.runtime_unit]):
        yield from _dropped_hook(snapshot, unit)


def _dropped_hook(snapshot: Snapshot, unit: str) -> Iterator[str]:
    files = unit_files.paths_of(snapshot, unit)

    def has_hook(count: int) -> bool:
        commands = unit_files.read_section(snapshot, files[:count], "Service").get("ExecStartPre")
        return any(paths.START_HOOK in command for command in commands or [])

    for count, path in enumerate(files):
        if has_hook(count) and not has_hook(count + 1):
            yield f"{unit} will not run {paths.START_HOOK}, since {path} empties ExecStartPre"


def _added_conditions(service: Service) -> Iterator[str]:
    for path in service.unit_paths[1:]:
        for section in ("Unit", "Service"):
            for key, values in unit_files.read_section(service.snapshot, [path], section).items():
                if values and key.startswith(("Condition", "Assert", "ExecCondition")):
                    yield f"{service.name} may not start, since {path} sets {key}"


def _host_units(snapshot: Snapshot) -> set[str]:
    """Return the top-level slices of the host, and its services that no such slice holds."""
    files = "\n".join(snapshot.files)
    slices = re.findall(r"(?m)/systemd/[\w.]+/([^/\n-]+\.slice)(?:\.d/|$)", files)
    services = re.findall(r"(?m)/systemd/[\w.]+/([^/\n]+\.service)$", files)
    outside = (s for s in services if re.match(r"-\.|kubepods\b", _slice_of(snapshot, s) or ""))
    others = {*_POD_SLICES, paths.UNCONFINED_SLICE, slurm.SLURMD}
    return {*_HOST_UNITS, *slices, *outside} - others


def _slice_of(snapshot: Snapshot, name: str) -> str | None:
    """Return the slice that a service names, or None if the image has no such service."""
    service = Service.read(snapshot, name)
    return "".join(service.settings.get("Slice", [])[-1:]) if service else None


def _allowed_cpus(snapshot: Snapshot, unit: str) -> tuple[CpuSet, str]:
    """Return the unit's AllowedCPUs, whose assignments add up, and a clause that names the last."""
    files, section = unit_files.paths_of(snapshot, unit), unit.rpartition(".")[2].title()
    lists = unit_files.read_section(snapshot, files, section).get("AllowedCPUs", [])
    setting = [p for p in files if "AllowedCPUs" in unit_files.read_section(snapshot, [p], section)]
    cpus = CpuSet.union(CpuSet.parse(text.replace('"', "")) for text in lists)
    if setting:
        return cpus, f", by {setting[-1]}"
    placing = unit_files.source_of(snapshot, files, section, "Slice")
    return cpus, f", by Slice= in {placing}" if placing else ""


def _includes(present: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        table = present if isinstance(present, dict) else {}
        return all(_includes(table.get(key), value) for key, value in wanted.items())
    return str(present).lower() == str(wanted).lower()
