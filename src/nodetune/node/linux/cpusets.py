"""Finds the `AllowedCPUs=` that units have from other people's files."""

from __future__ import annotations

import contextlib

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import InputError
from nodetune.model.snapshot import Snapshot
from nodetune.node.linux import unit_files
from nodetune.node.linux.tree import Tree

_KEY = "AllowedCPUs"
# systemd keeps run-time properties here, ours among them. A running unit's cgroup shows those.
_RUN_TIME = ("/run/systemd/system.control/", "/run/systemd/transient/")


def collect(snapshot: Snapshot, tree: Tree) -> None:
    # In a snapshot of their own, since a unit's files can hold secrets.
    units, found = Snapshot(), {}
    for unit in _units_that_mention_it(tree):
        unit_files.collect(units, tree, unit)
        section = unit.rpartition(".")[2].title()
        paths = list(filter(_is_someone_elses, unit_files.paths_of(units, unit)))
        lists = unit_files.read_section(units, paths, section).get(_KEY, [])
        if cpus := _added_up(lists):
            found[unit] = [str(cpus), unit_files.source_of(units, paths, section, _KEY)]
    snapshot.facts["allowed_cpus"] = found


def configured(snapshot: Snapshot) -> dict[str, tuple[CpuSet, str]]:
    """Return the CPUs of each unit that has some, and the last file that sets them."""
    stored = snapshot.facts.get("allowed_cpus", {})
    return {unit: (CpuSet.parse(cpus), path) for unit, (cpus, path) in stored.items()}


def _units_that_mention_it(tree: Tree) -> list[str]:
    found = set()
    for folder in unit_files.FOLDERS:
        for name in tree.names(folder):
            unit = name.removesuffix(".d")
            if not unit.endswith((".slice", ".scope", ".service")):
                continue
            paths = [f"{folder}/{name}"] if name == unit else tree.glob(f"{folder}/{name}/*.conf")
            for path in filter(_is_someone_elses, paths):
                if _KEY.encode() in (tree.read(path) or b""):
                    found.add(unit)
    return sorted(found)


def _is_someone_elses(path: str) -> bool:
    return not (path.startswith(_RUN_TIME) or path.endswith("/90-nodetune.conf"))


def _added_up(lists: list[str]) -> CpuSet:
    cpus = CpuSet()
    for text in lists:
        with contextlib.suppress(InputError):  # systemd also skips a line that it cannot parse
            cpus |= CpuSet.parse(text.replace('"', ""))
    return cpus
