"""What every pod and host unit uses. That says who was busy, and not who was in the way."""

from __future__ import annotations

import glob
import re
from collections.abc import Collection
from itertools import islice

from nodetune.model.cpuset import CpuSet
from nodetune.node.linux import cgroup_files, files
from nodetune.node.pods.cgroups import Cgroups

_BYTES = re.compile(r"[rw]bytes=(\d+)")
# Figures from longer before a reading began say nothing about who was busy in it.
_FRESH_S = 15
# Every victim of a reading names them anew, so the smaller users are left out.
_MOST_USERS = 12


class Usage:
    """Reads each figure at most once in a reading. The largest users come first."""

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._totals: dict[str, tuple[float, dict[str, int]]] = {}
        self.begin_reading((0, 0))

    def begin_reading(self, span: tuple[float, float]) -> None:
        self._span = span
        self._figures: dict[str, list[tuple[str, int]]] = {}
        self._allowed: dict[str, CpuSet] = {}
        self.files_read = 0

    def cpu(self, cpus: Collection[int]) -> dict[str, float]:
        """Return the CPU time of the cgroups that may run on these CPUs, since the last reading."""
        grown = self._ranked("cpu.stat")
        rivals = (pair for pair in grown if cpus and self._may_use(pair[0], cpus))
        return dict(islice(rivals, _MOST_USERS))

    def io(self) -> dict[str, float]:
        return dict(self._ranked("io.stat")[:_MOST_USERS])

    def memory(self) -> dict[str, float]:
        return dict(self._ranked("memory.current")[:_MOST_USERS])

    def _ranked(self, name: str) -> list[tuple[str, int]]:
        if name not in self._figures:
            figures = {c: _figure(f"{self._cgroups.root}/{c}", name) for c in self._listed()}
            self.files_read += len(figures)
            if name != "memory.current":
                figures = self._growth(name, figures)
            used = [(cgroup, figure) for cgroup, figure in figures.items() if figure > 0]
            self._figures[name] = sorted(used, key=lambda pair: -pair[1])
        return self._figures[name]

    def _growth(self, name: str, totals: dict[str, int]) -> dict[str, int]:
        at_s, before = self._totals.get(name, (0, {}))
        self._totals[name] = self._span[1], totals
        if not before or at_s < self._span[0] - _FRESH_S:
            return {}
        return {cgroup: total - before.get(cgroup, 0) for cgroup, total in totals.items()}

    def _listed(self) -> list[str]:
        root = self._cgroups.root
        units = (unit[len(root) + 1 : -1] for unit in glob.glob(f"{root}/*.slice/*/"))
        return [*self._cgroups.of_pods(), *(u for u in units if not u.startswith("kubepods"))]

    def _may_use(self, cgroup: str, cpus: Collection[int]) -> bool:
        if cgroup not in self._allowed:
            self._allowed[cgroup] = self._cpus_of(cgroup)
        allowed = self._allowed[cgroup]
        return not allowed or any(cpu in allowed for cpu in cpus)

    def _cpus_of(self, cgroup: str) -> CpuSet:
        # A pod's CPUs are set on its containers, and a unit's often on its slice.
        parent, effective = cgroup.rpartition("/")[0], "cpuset.cpus.effective"
        patterns = f"{cgroup}/*/cpuset.cpus", f"{cgroup}/{effective}", f"{parent}/{effective}"
        for pattern in patterns:
            self.files_read += 2
            texts = map(files.read_line, glob.glob(f"{self._cgroups.root}/{pattern}"))
            if allowed := CpuSet.union(map(CpuSet.parse, texts)):
                return allowed
        return CpuSet()


def _figure(folder: str, name: str) -> int:
    """Return what one of a cgroup's files says that it has used."""
    if name == "cpu.stat":
        return cgroup_files.used_us(folder) or 0
    text = files.read_line(f"{folder}/{name}")
    return sum(map(int, _BYTES.findall(text))) if name == "io.stat" else int(text or 0)
