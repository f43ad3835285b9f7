"""Confines host services to the housekeeping CPUs, and gives them a high CPU weight."""

from __future__ import annotations

import re

from nodetune.claims import Claims
from nodetune.knobs.knob import DesiredState, Knob
from nodetune.model import paths
from nodetune.model.changes import Change, Run, Set
from nodetune.model.reads import Reads
from nodetune.model.service import Service
from nodetune.platforms.platform import Platform
from nodetune.rendering import render

_UNITS = ("init.scope", "system.slice", "user.slice")
_WEIGHT = 10000
_PROPERTY_OF_FILE = {"cpuset.cpus.effective": "AllowedCPUs", "cpu.weight": "CPUWeight"}
# It takes effect without a daemon-reload, which can take GPUs away from running containers.
_SET_PROPERTY = ("systemctl", "set-property", "--runtime")


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, KNOB.name, setter=_set_property)
    if not desired.live_partition:
        return [*_reset_baked_values(node, claims), *claims.changes()]
    cpus, found = desired.live_partition.housekeeping, []
    values = (str(cpus), str(_WEIGHT))
    for unit in _host_units(node):
        text = render("slice.conf", section=unit.split(".")[1].title(), cpus=cpus, weight=_WEIGHT)
        claims.file(_drop_in(unit), text)
        if _has_started(node, unit):
            for path, value in zip(_files_of(unit), values):
                claims.setting(path, value, holds=node.snapshot.value(path) == value)
        elif node.snapshot.files.get(_drop_in(unit)) != text:
            found.append(_set_on_inactive_unit(unit, values))
    return [*found, *claims.changes()]


def _reset_baked_values(node: Platform, claims: Claims) -> list[Change]:
    """Reset the slices of a baked node, which booted tuned and has no original values recorded."""
    units = [unit for unit in _host_units(node) if _drop_in(unit) in claims.held]
    return [
        *(_set_on_inactive_unit(unit, ("", "")) for unit in units if not _has_started(node, unit)),
        *(
            Set(path, "", node.snapshot.value(path), None, _set_property(path, ""))
            for unit in units
            for path in _files_of(unit)
            if path in node.snapshot.files and path not in claims.held
        ),
    ]


def _has_started(node: Platform, unit: str) -> bool:
    # Early in a boot, a slice lacks the files of controllers that nothing uses yet.
    signs = [*_files_of(unit), f"/sys/fs/cgroup/{unit}/cgroup.events"]
    return any(path in node.snapshot.files for path in signs)


def _set_on_inactive_unit(unit: str, values: tuple[str, str]) -> Change:
    """Set the properties on a unit that systemd may have loaded without our drop-in."""
    properties = [f"{name}={value}" for name, value in zip(_PROPERTY_OF_FILE.values(), values)]
    return Run(f"set {' '.join(properties)} on {unit}", [*_SET_PROPERTY, unit, *properties])


def _files_of(unit: str) -> list[str]:
    return [f"/sys/fs/cgroup/{unit}/{name}" for name in _PROPERTY_OF_FILE]


def _drop_in(unit: str) -> str:
    return f"{paths.UNIT_FOLDER}/{unit}.d/90-nodetune.conf"


def problems(node: Platform, desired: DesiredState) -> list[str]:
    if desired.partition is None:
        return []
    sources = [word for word in node.kernel_args if word.startswith("systemd.cpu_affinity=")]
    units = "|".join(map(re.escape, (node.flavour.unit, node.runtime_unit)))
    sources += [
        f"CPUAffinity= in {path}"
        for path, text in node.snapshot.files.items()
        if re.search(rf"/systemd/system(\.conf|/({units}))", path)
        and re.search(r"(?m)^\s*CPUAffinity\s*=\s*\S", text.rpartition("CPUAffinity=\n")[2])
    ]
    return [
        f"pods would inherit the CPU affinity that {source} sets; remove it" for source in sources
    ]


def _host_units(node: Platform) -> list[str]:
    """Return the host's slices, with any that the platform keeps the kubelet or runtime in."""
    services = (
        Service.read(node.snapshot, unit) for unit in (node.flavour.unit, node.runtime_unit)
    )
    named = {name for service in services if service for name in service.settings.get("Slice", [])}
    own = {name for name in named if re.fullmatch(r"(?!kubepods)\w+\.slice", name)}
    return sorted({*_UNITS, *own})


def _set_property(path: str, value: str) -> list[str]:
    *_, unit, name = path.split("/")
    return [*_SET_PROPERTY, unit, f"{_PROPERTY_OF_FILE[name]}={value}"]


_READS = Reads(
    files=[
        *(f"/sys/fs/cgroup/*.s*/{name}" for name in ("cgroup.events", *_PROPERTY_OF_FILE)),
        "/etc/systemd/system.conf",
        "/etc/systemd/system.conf.d/*.conf",
    ]
)
KNOB = Knob(
    "slices", "Host services", changes, problems, reads=_READS, at_boot=True, switchable=True
)
