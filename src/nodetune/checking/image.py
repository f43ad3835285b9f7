"""What an image's kernel, kubelet, runtime and systemd will make of its files.

Each function reads the files as their owner does, and returns what will differ from the plan.
"""

import posixpath
from collections.abc import Iterator
from typing import Any

from nodetune.model import cmdline, paths, unit_files
from nodetune.model.cpuset import CpuSet
from nodetune.model.plan import Plan
from nodetune.model.service import Service
from nodetune.model.snapshot import Snapshot
from nodetune.model.tree import Tree
from nodetune.platforms.boot import boot_loader
from nodetune.platforms.platform import Platform

_HOST_UNITS = ("init.scope", "system.slice", "user.slice", "later.slice")  # the last has no file
_POD_SLICES = ("-.slice", "kubepods.slice", "kubepods-burstable.slice", "kubepods-besteffort.slice")
_OWN_UNITS = (paths.APPLY_UNIT, paths.FIRST_BOOT_UNIT, *paths.SERVICES)
_DEFAULT_TARGET = "default.target"
_NO_SERVICES = ("rescue.target", "emergency.target", "basic.target")


def add_units(snapshot: Snapshot, tree: Tree) -> None:
    """Add everyone's files for the units that these functions read."""
    for unit in (*_host_units(snapshot), *_POD_SLICES, *_OWN_UNITS, _DEFAULT_TARGET):
        unit_files.collect(snapshot, tree, unit)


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
    for unit in sorted({*_host_units(image.snapshot)} - {*image.slurm_slices}):
        cpus, source = _allowed_cpus(image.snapshot, unit)
        if not (cpus and cpus <= plan.housekeeping):
            yield f"{unit} will have {f'the CPUs {cpus}' if cpus else 'every CPU'}{source}"
    for unit in (*_POD_SLICES, *image.slurm_slices):
        cpus, source = _allowed_cpus(image.snapshot, unit)
        if cpus and not plan.isolated <= cpus:
            yield f"{unit} will keep pods or jobs on the CPUs {cpus}{source}"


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


def _added_conditions(service: Service) -> Iterator[str]:
    for path in service.unit_paths[1:]:
        for section in ("Unit", "Service"):
            for key, values in unit_files.read_section(service.snapshot, [path], section).items():
                if values and key.startswith(("Condition", "Assert", "ExecCondition")):
                    yield f"{service.name} may not start, since {path} sets {key}"


def _host_units(snapshot: Snapshot) -> set[str]:
    names = map(posixpath.basename, snapshot.matching("*/systemd/system/*.slice"))
    top_level = {name for name in names if "-" not in name}
    return {*_HOST_UNITS, *top_level} - {*_POD_SLICES, paths.UNCONFINED_SLICE}


def _allowed_cpus(snapshot: Snapshot, unit: str) -> tuple[CpuSet, str]:
    """Return the unit's AllowedCPUs, whose assignments add up, and a clause that names the last."""
    files, section = unit_files.paths_of(snapshot, unit), unit.rpartition(".")[2].title()
    lists = unit_files.read_section(snapshot, files, section).get("AllowedCPUs", [])
    setting = [p for p in files if "AllowedCPUs" in unit_files.read_section(snapshot, [p], section)]
    cpus = CpuSet.union(CpuSet.parse(text.replace('"', "")) for text in lists)
    return cpus, f", by {setting[-1]}" if setting else ""


def _includes(present: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        table = present if isinstance(present, dict) else {}
        return all(_includes(table.get(key), value) for key, value in wanted.items())
    return str(present).lower() == str(wanted).lower()
