"""Confines host services to the housekeeping CPUs, and gives the main slices a high CPU weight.

A drop-in in `slice.d` confines every slice, also one that appears later. A drop-in of the same
name exempts a unit from it. A slice that holds Slurm's jobs is exempt, and the units in it are
confined one by one, through `service.d`.
"""

from __future__ import annotations

import re

from nodetune.claims import Claims
from nodetune.knobs import boot_args
from nodetune.knobs.knob import DesiredState, Knob
from nodetune.model import paths, unit_files
from nodetune.model.changes import MANAGER, Change, Disturbs, Remove, Run, Set, Write
from nodetune.model.cpuset import CpuSet
from nodetune.model.plan import Plan
from nodetune.model.reads import Reads
from nodetune.model.service import Service
from nodetune.platforms import slurm
from nodetune.platforms.platform import Platform
from nodetune.rendering import render

_CGROUPS = "/sys/fs/cgroup"
_MAIN_UNITS = ("init.scope", "system.slice", "user.slice")
_WEIGHT = "10000"
# A name that ends in a dash stands for every unit that starts so.
_EXEMPT_SLICES = ("-.slice", "kubepods.slice", "kubepods-.slice", paths.UNCONFINED_SLICE)
# Containers are scopes too, so only these kinds are confined beside Slurm's jobs.
_HOST_SCOPES = ("run-.scope", "crio-conmon-.scope")
_DOCKER = "docker-.scope"
_CPUS, _CPU_WEIGHT = "cpuset.cpus.effective", "cpu.weight"
_PROPERTY_OF_FILE = {_CPUS: "AllowedCPUs", _CPU_WEIGHT: "CPUWeight"}
# It takes effect without a daemon-reload, which can take GPUs away from running containers.
_SET_PROPERTY = ("systemctl", "set-property", "--runtime")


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
    after = _confine_the_rest(node, claims, plan, wanted) if plan else []
    if "slice" in new:
        inactive = (unit for unit in _inactive_slices(node) if unit not in wanted)
        after += [_set_on_inactive_unit(unit, wanted["slice"]) for unit in inactive]
    if new & {"slice", "service"}:
        after += _reload_if_harmless(node)
    return [*before, *sorted(claims.changes(), key=_exemptions_outlast_the_rule), *after]


def _wanted(node: Platform, plan: Plan) -> dict[str, dict[str, str]]:
    """Return the values for the cgroup files of each unit, or type of units, with a drop-in."""
    confined = {_CPUS: str(plan.housekeeping)}
    wanted = {"slice": confined}
    wanted |= {unit: {} for unit in (*_EXEMPT_SLICES, *node.slurm_slices)}
    for unit in _main_units(node):
        wanted[unit] = {**wanted.get(unit, confined), _CPU_WEIGHT: _WEIGHT}
    if node.slurm_slices:
        exempt = (slurm.SLURMD, paths.PROBE_UNIT, *plan.profile.host.unconfined_units)
        scopes = _HOST_SCOPES if "docker" in node.runtime_endpoint else (*_HOST_SCOPES, _DOCKER)
        wanted |= {unit: {} for unit in exempt} | dict.fromkeys(["service", *scopes], confined)
    return wanted


def _render(unit: str, values: dict[str, str]) -> str:
    section = unit.rpartition(".")[2].title()
    return render(
        "slice.conf", section=section, cpus=values.get(_CPUS), weight=values.get(_CPU_WEIGHT)
    )


def _confine_the_rest(
    node: Platform, claims: Claims, plan: Plan, wanted: dict[str, dict[str, str]]
) -> list[Change]:
    """Confine the other units that run now, which have not read the drop-ins."""
    found: list[Change] = []
    cpus, earlier = str(plan.housekeeping), _cpus_in_our_drop_ins(node, claims)
    for cgroup in _to_confine(node, wanted):
        path, own = f"{cgroup}/{_CPUS}", _own_cpus(node, cgroup)
        holds = bool(own) and CpuSet.parse(own) <= plan.housekeeping
        if path in claims.held or (own and own not in earlier):
            claims.setting(path, cpus, holds=holds)
        elif not holds:
            found.append(_set(node, path, cpus))
    return found


def _to_confine(node: Platform, wanted: dict[str, dict[str, str]]) -> list[str]:
    found = []
    for cgroup in _cgroups(node):
        parent, _, unit = cgroup.removeprefix(f"{_CGROUPS}/").rpartition("/")
        if unit in wanted or slurm.holds_jobs(unit):
            continue
        is_empty = "populated 0" in node.snapshot.value(f"{cgroup}/cgroup.events")
        if parent in ("", *node.slurm_slices) and (
            unit.endswith(".slice") or (parent and not is_empty)
        ):
            found.append(cgroup)
    return found


def _release(node: Platform, claims: Claims, wanted: dict[str, dict[str, str]]) -> list[Change]:
    """Reset what units took from drop-ins that go or change, of which the ledger knows nothing."""
    found: list[Change] = []
    earlier, now = _cpus_in_our_drop_ins(node, claims), wanted.get("slice", {}).get(_CPUS)
    still_confined = _to_confine(node, wanted) if wanted else []
    for cgroup in _cgroups(node):
        unit, own = cgroup.rpartition("/")[2], _own_cpus(node, cgroup)
        was_ours = unit.endswith(".slice") or {_drop_in(unit), _drop_in("service")} & {*claims.held}
        stays = _CPUS in wanted[unit] if unit in wanted else own == now or cgroup in still_confined
        if was_ours and own in earlier and not stays and f"{cgroup}/{_CPUS}" not in claims.held:
            # Clearing the property would leave a running unit's cpuset as it is.
            found.append(_set(node, f"{cgroup}/{_CPUS}", str(node.machine.online)))
    if wanted:
        return found
    for unit in (unit for unit in _main_units(node) if _drop_in(unit) in claims.held):
        weight = f"{_CGROUPS}/{unit}/{_CPU_WEIGHT}"
        if not _has_started(node, unit):
            found.append(_set_on_inactive_unit(unit, dict.fromkeys(_PROPERTY_OF_FILE, "")))
        elif weight in node.snapshot.files and weight not in claims.held:
            found.append(_set(node, weight, ""))
    if _drop_in("slice") in claims.held:
        inactive = set(_inactive_slices(node)) - {*_main_units(node), *_EXEMPT_SLICES}
        found += [_set_on_inactive_unit(unit, {_CPUS: ""}) for unit in sorted(inactive)]
    return found


def _reload_if_harmless(node: Platform) -> list[Change]:
    """Reach the units that systemd has loaded and not started: in a first boot, nearly all."""
    has_kubelet = node.is_running(node.flavour.unit)
    if node.work.disturbed_by(Disturbs.SERVICE) or (has_kubelet and not node.slurm_slices):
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


def _cpus_in_our_drop_ins(node: Platform, claims: Claims) -> set[str]:
    texts = (node.snapshot.files.get(path, "") for path in claims.held)
    return set(re.findall(r"AllowedCPUs=(\S+)", "\n".join(texts)))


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
    *_, folder, name = path.split("/")
    # systemd puts an underscore before a name that could be taken for a controller's file.
    return [*_SET_PROPERTY, folder.removeprefix("_"), f"{_PROPERTY_OF_FILE[name]}={value}"]


def _drop_in(unit: str) -> str:
    return f"{paths.UNIT_FOLDER}/{unit}.d/90-nodetune.conf"


def problems(node: Platform, desired: DesiredState) -> list[str]:
    if desired.partition is None:
        return []
    inherited = [
        f"pods would inherit the CPU affinity that {source} sets; remove it"
        for source in _affinity_sources(node)
    ]
    return inherited + [
        f"Slurm's jobs would get only the housekeeping CPUs in the nested slice {name}, "
        f"which {path} names; choose a name with no dash"
        for name, path in slurm.named_slices(node.snapshot).items()
        if "-" in name.removeprefix("-.")
    ]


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
