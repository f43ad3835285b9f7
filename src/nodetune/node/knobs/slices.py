"""Confines host services to the housekeeping CPUs, and gives the main slices a high CPU weight.

A drop-in in `slice.d` confines every slice, also one that appears later. A drop-in of the same
name exempts a unit from it, such as one whose cpuset someone else has set. A slice that holds
Slurm's jobs or containers is exempt, and the services in it are confined through `service.d`.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from nodetune.files.rendering import render
from nodetune.model import paths
from nodetune.model.changes import MANAGER, Change, Disturbs, Remove, Run, Set, Write
from nodetune.model.cpuset import CpuSet
from nodetune.model.plan import Plan
from nodetune.node.knobs.boot import boot_args
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.linux import cpusets, slurm, unit_files
from nodetune.node.linux.reads import Reads
from nodetune.node.linux.service import Service
from nodetune.node.platform import Platform
from nodetune.node.pods import container_units

_CGROUPS = "/sys/fs/cgroup"
_MAIN_UNITS = ("init.scope", "system.slice", "user.slice")
_WEIGHT = "10000"
# A name that ends in a dash stands for every unit that starts so.
_EXEMPT_SLICES = ("-.slice", "kubepods.slice", "kubepods-.slice", paths.UNCONFINED_SLICE)
# Containers are scopes too, so only these kinds are confined, where that slice is exempt.
_HOST_SCOPES = {
    "system.slice": ("run-.scope", "crio-conmon-.scope"),
    "machine.slice": ("libpod-conmon-.scope",),
    "user.slice": ("session-.scope",),
}
_CPUS, _CPU_WEIGHT = "cpuset.cpus.effective", "cpu.weight"
_PROPERTY_OF_FILE = {_CPUS: "AllowedCPUs", _CPU_WEIGHT: "CPUWeight"}
# It takes effect without a daemon-reload, which can take GPUs away from running containers.
_SET_PROPERTY = ("systemctl", "set-property", "--runtime")


_Wanted = dict[str, dict[str, str]]  # the values of cgroup files, by the name of a drop-in's folder


class _SiteCpuset(NamedTuple):
    cpus: CpuSet
    source: str


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims, plan = Claims(node, KNOB.name, setter=_set_property), desired.live_partition
    wanted = _wanted(node, plan) if plan else {}
    texts = {_drop_in(unit): _render(unit, values) for unit, values in wanted.items()}
    claims.files(texts)
    new = {
        unit for unit in wanted if node.snapshot.files.get(_drop_in(unit)) != texts[_drop_in(unit)]
    }
    before = _release(node, claims, wanted)
    for unit in _main_units(node) if plan else ():
        if _has_started(node, unit):
            for name, value in wanted[unit].items():
                path = f"{_CGROUPS}/{unit}/{name}"
                claims.setting(path, value, holds=node.snapshot.value(path) == value)
        elif unit in new:
            before.append(_set_on_inactive_unit(unit, wanted[unit]))
    after: list[Change] = []
    for cgroup in _to_confine(node, wanted):
        path, cpus = f"{cgroup}/{_CPUS}", wanted["slice"][_CPUS]
        if path in claims.held:
            claims.setting(path, cpus, holds=_own_cpus(node, cgroup) == cpus)
        elif _own_cpus(node, cgroup) != cpus:
            # Only while a drop-in has the same CPUs can a later run tell that they are ours.
            (before if _has_our_cpus(node, cgroup) else after).append(_set(node, path, cpus))
    for unit in _inactive_slices(node):
        if "slice" in new and unit not in wanted:
            after.append(_set_on_inactive_unit(unit, wanted["slice"]))
        elif unit in new and _CPUS not in wanted[unit] and _drop_in("slice") in claims.held:
            before.append(_set_on_inactive_unit(unit, {_CPUS: _configured_cpus(node, unit)}))
    if new & {"slice", "service"}:
        after += _reload_if_harmless(node)
    return [*before, *sorted(claims.changes(), key=_exemptions_outlast_the_rule), *after]


def confined_to(node: Platform) -> set[CpuSet]:
    """Return the CPUs in our drop-ins: none on an untuned node, and two sets during a change."""
    drop_ins = (path for path, entry in node.ledger.entries.items() if entry.knob == KNOB.name)
    texts = "\n".join(node.snapshot.files.get(path, "") for path in drop_ins)
    return set(map(CpuSet.parse, re.findall(r"(?m)^AllowedCPUs=([\d,-]+)$", texts)))


def _wanted(node: Platform, plan: Plan) -> _Wanted:
    confined, exempt_slices = {_CPUS: str(plan.housekeeping)}, _slices_with_work(node)
    wanted: _Wanted = {"slice": confined}
    exempt = [*_units_with_work(node), *_site_cpusets(node, plan)]
    if exempt_slices:
        exempt += [paths.PROBE_UNIT, *plan.profile.host.unconfined_units]
        wanted["service"] = confined
        for name in sorted(exempt_slices):
            wanted |= dict.fromkeys(_HOST_SCOPES.get(name, ()), confined)
    for unit in exempt:
        if exempt_slices or unit.endswith(".slice") or unit in _MAIN_UNITS:
            wanted[unit] = {}
    for unit in _main_units(node):
        wanted[unit] = {**wanted.get(unit, confined), _CPU_WEIGHT: _WEIGHT}
    return wanted


def _slices_with_work(node: Platform) -> set[str]:
    """Return the slices in which host units run beside jobs or containers."""
    names = (*node.slurm_slices, *container_units.names(node.snapshot))
    return {name for name in names if name.endswith(".slice")}


def _units_with_work(node: Platform) -> list[str]:
    slurms = [*node.slurm_slices, slurm.SLURMD] if node.slurm_slices else []
    return [*_EXEMPT_SLICES, *slurms, *sorted(container_units.names(node.snapshot))]


def _site_cpusets(node: Platform, plan: Plan) -> dict[str, _SiteCpuset]:
    """Return the host's units whose cpuset someone else has set, in a file or as they run."""
    found = {
        unit: _SiteCpuset(cpus, f"AllowedCPUs= in {path}")
        for unit, (cpus, path) in cpusets.configured(node.snapshot).items()
    }
    is_tuned = bool(confined_to(node))
    for cgroup in _cgroups(node):
        unit, own = _unit_of(cgroup), _own_cpus(node, cgroup)
        if _is_work(node, cgroup):
            found.pop(unit, None)
            continue
        # Releasing a unit leaves it with every CPU, which is no one's choice.
        if not own or node.machine.online <= CpuSet.parse(own) or _has_our_cpus(node, cgroup):
            continue
        if own == _configured_cpus(node, unit):
            continue
        # A run that was cut off can leave the new CPUs, and a nested slice can start on older ones.
        may_be_ours = own == str(plan.housekeeping) or re.fullmatch(r".+-.+\.slice", unit)
        if not (is_tuned and may_be_ours) or _is_exempt_now(node, unit):
            found[unit] = _SiteCpuset(CpuSet.parse(own), "a setting made at run time")
    free = {*_units_with_work(node), *plan.profile.host.unconfined_units}
    return {
        unit: found[unit]
        for unit in sorted(found)
        if free.isdisjoint(unit_files.drop_in_names(unit))
        and not (slurm.holds_jobs(unit) or unit.startswith("nodetune"))
    }


def _is_work(node: Platform, cgroup: str) -> bool:
    below_root = cgroup.removeprefix(f"{_CGROUPS}/")
    return (
        below_root.startswith(f"{paths.UNCONFINED_SLICE}/")
        or slurm.holds_jobs(_unit_of(cgroup))
        or container_units.holds(node.snapshot, below_root)
    )


def _has_our_cpus(node: Platform, cgroup: str) -> bool:
    if f"{cgroup}/{_CPUS}" in node.ledger.entries:
        return True
    unit, own = _unit_of(cgroup), _own_cpus(node, cgroup)
    if not own or own == _configured_cpus(node, unit) or _is_exempt_now(node, unit):
        return False
    return CpuSet.parse(own) in confined_to(node)


def _is_exempt_now(node: Platform, unit: str) -> bool:
    text = node.snapshot.files.get(_drop_in(unit))
    return text is not None and "AllowedCPUs=" not in text


def _render(unit: str, values: dict[str, str]) -> str:
    section = unit.rpartition(".")[2].title()
    return render(
        "slice.conf", section=section, cpus=values.get(_CPUS), weight=values.get(_CPU_WEIGHT)
    )


def _to_confine(node: Platform, wanted: _Wanted) -> list[str]:
    """Return the running units, but for the main ones, that no confined slice holds."""
    found, with_work = [], _slices_with_work(node)
    for cgroup in _cgroups(node) if wanted else ():
        *parents, unit = cgroup.removeprefix(f"{_CGROUPS}/").split("/")
        if unit in wanted or _is_exempt(unit, wanted) or _is_work(node, cgroup):
            continue
        if any(with_work.isdisjoint(unit_files.drop_in_names(parent)) for parent in parents):
            continue
        is_empty = "populated 0" in node.snapshot.value(f"{cgroup}/cgroup.events")
        if unit.endswith(".slice") or (parents and not is_empty):
            found.append(cgroup)
    return found


def _is_exempt(unit: str, wanted: _Wanted) -> bool:
    names = [name for name in unit_files.drop_in_names(unit) if name in wanted]
    return bool(names) and _CPUS not in wanted[names[0]]


def _release(node: Platform, claims: Claims, wanted: _Wanted) -> list[Change]:
    """Reset what units took from drop-ins that go or change, of which the ledger knows nothing."""
    found: list[Change] = []
    now, still_confined = wanted.get("slice", {}).get(_CPUS), _to_confine(node, wanted)
    for cgroup in _cgroups(node):
        unit, path = _unit_of(cgroup), f"{cgroup}/{_CPUS}"
        was_ours = unit.endswith(".slice") or {_drop_in(unit), _drop_in("service")} & {*claims.held}
        if not (was_ours and _has_our_cpus(node, cgroup)) or path in claims.held:
            continue
        is_freed = _is_exempt(unit, wanted) or (
            _is_work(node, cgroup) and _was_confined(node, unit)
        )
        stays = unit in wanted or cgroup in still_confined or _own_cpus(node, cgroup) == now
        if is_freed or not (stays or _is_work(node, cgroup)):
            # Clearing the property would leave a running unit's cpuset as it is.
            found.append(_set(node, path, _configured_cpus(node, unit) or str(node.machine.online)))
    if wanted:
        return found
    for unit in (unit for unit in _main_units(node) if _drop_in(unit) in claims.held):
        weight = f"{_CGROUPS}/{unit}/{_CPU_WEIGHT}"
        if not _has_started(node, unit):
            values = {_CPUS: _configured_cpus(node, unit), _CPU_WEIGHT: ""}
            found.append(_set_on_inactive_unit(unit, values))
        elif weight in node.snapshot.files and weight not in claims.held:
            found.append(_set(node, weight, ""))
    if _drop_in("slice") in claims.held:
        for unit in sorted(set(_inactive_slices(node)) - {*_main_units(node), *_EXEMPT_SLICES}):
            found.append(_set_on_inactive_unit(unit, {_CPUS: _configured_cpus(node, unit)}))
    return found


def _was_confined(node: Platform, unit: str) -> bool:
    """Return whether a drop-in of ours reaches the unit, whose own CPUs could equal ours."""
    names = (*unit_files.drop_in_names(unit), unit.rpartition(".")[2])
    return any(_drop_in(name) in node.snapshot.files for name in names)


def _configured_cpus(node: Platform, unit: str) -> str:
    """Return the unit's `AllowedCPUs=` from other people's files, or ""."""
    configured = cpusets.configured(node.snapshot)
    names = [name for name in unit_files.drop_in_names(unit) if name in configured]
    return str(configured[names[0]][0]) if names else ""


def _reload_if_harmless(node: Platform) -> list[Change]:
    """Reach the units that systemd has loaded and not started: in a first boot, nearly all."""
    has_kubelet = node.is_running(node.flavour.unit)
    if node.work.disturbed_by(Disturbs.SERVICE) or (has_kubelet and not _slices_with_work(node)):
        return []
    disturbs = Disturbs.SERVICE if has_kubelet else Disturbs.NOTHING
    return [Run("reload systemd", ["systemctl", "daemon-reload"], disturbs, MANAGER)]


def _exemptions_outlast_the_rule(change: Change) -> int:
    """Order the changes so that no pod or job can meet a drop-in for its type without its own."""
    if isinstance(change, (Write, Remove)) and change.path in map(_drop_in, ("slice", "service")):
        return 1 if isinstance(change, Write) else -1
    return 0


def _cgroups(node: Platform) -> list[str]:
    below = (path for path in node.snapshot.files if path.startswith(f"{_CGROUPS}/"))
    cgroups = {path.rpartition("/")[0] for path in below if "/kubepods" not in path}
    return sorted(cgroups - {_CGROUPS})


def _own_cpus(node: Platform, cgroup: str) -> str:
    files = node.snapshot.files
    return files.get(f"{cgroup}/cpuset.cpus", files.get(f"{cgroup}/{_CPUS}", "")).strip()


def _unit_of(cgroup: str) -> str:
    # systemd puts an underscore before a name that could be taken for a controller's file.
    return cgroup.rpartition("/")[2].removeprefix("_")


def _main_units(node: Platform) -> list[str]:
    """Return the host's main slices, with any that the platform keeps the kubelet or runtime in."""
    units = (node.flavour.unit, node.runtime_unit)
    services = filter(None, (Service.read(node.snapshot, unit) for unit in units))
    named = {name for service in services for name in service.settings.get("Slice", [])}
    own = {name for name in named if re.fullmatch(r"(?!kubepods)\w+\.slice", name)}
    return sorted({*_MAIN_UNITS, *own})


def _inactive_slices(node: Platform) -> list[str]:
    """Return the top-level slices that have a unit file and no cgroup."""
    names = {path.rpartition("/")[2] for path in node.snapshot.matching("*/systemd/system/*.slice")}
    return sorted(name for name in names if "-" not in name and not _has_started(node, name))


def _has_started(node: Platform, unit: str) -> bool:
    # Early in a boot, a slice lacks the files of controllers that nothing uses yet.
    signs = (f"{_CGROUPS}/{unit}/{name}" for name in ("cgroup.events", *_PROPERTY_OF_FILE))
    return any(path in node.snapshot.files for path in signs)


def _set(node: Platform, path: str, value: str) -> Change:
    return Set(path, value, node.snapshot.value(path), None, _set_property(path, value), True)


def _set_on_inactive_unit(unit: str, values: dict[str, str]) -> Change:
    """Set the properties on a unit that systemd may have loaded without our drop-in."""
    properties = [f"{_PROPERTY_OF_FILE[name]}={value}" for name, value in values.items()]
    return Run(f"set {' '.join(properties)} on {unit}", [*_SET_PROPERTY, unit, *properties])


def _set_property(path: str, value: str) -> list[str]:
    cgroup, _, name = path.rpartition("/")
    return [*_SET_PROPERTY, _unit_of(cgroup), f"{_PROPERTY_OF_FILE[name]}={value}"]


def _drop_in(unit: str) -> str:
    return f"{paths.UNIT_FOLDER}/{unit}.d/90-nodetune.conf"


def problems(node: Platform, desired: DesiredState) -> list[str]:
    if desired.partition is None:
        return []
    inherited = [
        f"pods would inherit the CPU affinity that {source} sets; remove it"
        for source in _affinity_sources(node)
    ]
    return (
        inherited
        + _cpuset_conflicts(node, desired.partition)
        + [
            f"Slurm's jobs would get only the housekeeping CPUs in the nested slice {name}, "
            f"which {path} names; choose a name with no dash"
            for name, path in slurm.named_slices(node.snapshot).items()
            if "-" in name.removeprefix("-.")
        ]
    )


def _cpuset_conflicts(node: Platform, plan: Plan) -> list[str]:
    # An image for any shape has no CPUs yet. On its nodes the cpuset stays, and `verify` names it.
    if plan.fingerprint == "any":
        return []
    found = []
    for unit, (cpus, source) in _site_cpusets(node, plan).items():
        if overlap := cpus & plan.isolated:
            or_list = ", list it in host.unconfined_units" if unit.endswith(".service") else ""
            found.append(
                f"{unit} has the CPUs {cpus} by {source}, and the plan gives {overlap} to pods; "
                f"add those to cpus.housekeeping{or_list}, or remove its cpuset"
            )
    return found


def _affinity_sources(node: Platform) -> list[str]:
    snapshot, words = node.snapshot, boot_args.other_arguments(node).split()
    found = [word for word in words if re.match(r"systemd\.cpu[_-]affinity=", word)]
    services = (node.flavour.unit, node.runtime_unit)
    for files, section in [
        (unit_files.manager_paths(snapshot), "Manager"),
        *((unit_files.paths_of(snapshot, unit), "Service") for unit in services),
    ]:
        if path := unit_files.source_of(snapshot, files, section, "CPUAffinity"):
            found.append(f"CPUAffinity= in {path}")
    return list(dict.fromkeys(found))


_BELOW_SLICES = ("*.slice/*.[sm]*", "*.slice/*.slice/*.service", "*.slice/*.slice/*.slice")
_READS = Reads(
    files=[
        f"{_CGROUPS}/*.s*/{_CPU_WEIGHT}",
        *(
            f"{_CGROUPS}/{units}/{name}"
            for units in ("*.s*", *_BELOW_SLICES)
            for name in ("cgroup.events", "cpuset.cpus", _CPUS)
        ),
        *(f"{base}/systemd/system/*.slice" for base in ("/etc", "/usr/lib", "/lib")),
        "/etc/systemd/system.conf",
        "/etc/systemd/system.conf.d/*.conf",
    ]
)
KNOB = Knob(
    "slices",
    "Host services",
    changes,
    problems,
    reads=_READS,
    at_boot=True,
    switchable=True,
    disturbs=Disturbs.CPUS,
)
