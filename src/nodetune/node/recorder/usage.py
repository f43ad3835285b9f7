"""What every pod and host unit uses. That says who was busy, and not who was in the way."""

from __future__ import annotations

import glob
import re
from collections.abc import Collection

from nodetune.model.cpuset import CpuSet
from nodetune.node import files
from nodetune.node.cgroups import Cgroups

_COUNTERS = {"cpu.stat": re.compile(r"usage_usec (\d+)"), "io.stat": re.compile(r"[rw]bytes=(\d+)")}
# A reading from longer ago says nothing about who is busy now.
_FRESH_S = 16


class Usage:
    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._totals: dict[str, tuple[float, dict[str, int]]] = {}
        self._growth: dict[str, dict[str, float]] = {}

    def cpu(self, now_s: float, cpus: Collection[int]) -> dict[str, float]:
        """Return the CPU time of the cgroups that may run on these CPUs, since the last reading."""
        grown = self._grown("cpu.stat", now_s)
        return {cgroup: used for cgroup, used in grown.items() if self._may_use(cgroup, cpus)}

    def io(self, now_s: float) -> dict[str, float]:
        return self._grown("io.stat", now_s)

    def memory(self) -> dict[str, float]:
        root = self._cgroups.root
        return {c: int(files.read_line(f"{root}/{c}/memory.current") or 0) for c in self._listed()}

    def _grown(self, name: str, now_s: float) -> dict[str, float]:
        at_s, before = self._totals.get(name, (-_FRESH_S, {}))
        if at_s != now_s:
            texts = {c: files.read_line(f"{self._cgroups.root}/{c}/{name}") for c in self._listed()}
            totals = {c: sum(map(int, _COUNTERS[name].findall(text))) for c, text in texts.items()}
            grown = {cgroup: total - before.get(cgroup, 0) for cgroup, total in totals.items()}
            is_fresh = bool(before) and now_s - at_s < _FRESH_S
            self._growth[name] = {c: n for c, n in grown.items() if n > 0 and is_fresh}
            self._totals[name] = now_s, totals
        return self._growth[name]

    def _listed(self) -> list[str]:
        root = self._cgroups.root
        units = (unit[len(root) + 1 : -1] for unit in glob.glob(f"{root}/*.slice/*/"))
        return [*self._cgroups.of_pods(), *(u for u in units if not u.startswith("kubepods"))]

    def _may_use(self, cgroup: str, cpus: Collection[int]) -> bool:
        root = self._cgroups.root
        # A pod's CPUs are set on its containers, and a unit's often on its slice.
        for pattern in (f"{cgroup}/*/cpuset.cpus", f"{cgroup}/cpuset.cpus.effective"):
            texts = map(files.read_line, glob.glob(f"{root}/{pattern}"))
            if allowed := CpuSet.union(map(CpuSet.parse, texts)):
                return any(cpu in allowed for cpu in cpus)
        parent = cgroup.rpartition("/")[0]
        allowed = CpuSet.parse(files.read_line(f"{root}/{parent}/cpuset.cpus.effective"))
        return not allowed or any(cpu in allowed for cpu in cpus)
