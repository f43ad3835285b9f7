"""The benchmark's cgroups, on the free CPUs of a node that has no work."""

from __future__ import annotations

import os
import sys

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import NodetuneError
from nodetune.node.bench import admission
from nodetune.node.bench.contention import Contention
from nodetune.node.linux import files
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.cgroups import ROOT

_LEAST_CPUS = 2


class Arena(Contention):
    def __init__(self, cpus: int | None = _LEAST_CPUS, root: str = "") -> None:
        """With None, it takes every load-balanced CPU that no pod holds.

        It raises NodetuneError on a node that has work.
        """
        self._root, self._tree = root, Folder(root or "/")
        super().__init__(self._choose_cpus(cpus, held=admission.admit(self._tree)))

    def start_round(self, number: int, rounds: int) -> None:
        """Report progress. It raises NodetuneError if the node has been given work meanwhile."""
        admission.require_nothing_scheduled(self._tree)
        # Over SSH this write is also how a lost connection ends the run.
        print(f"round {number} of {rounds}", file=sys.stderr, flush=True)

    def _choose_cpus(self, count: int | None, held: CpuSet) -> list[int]:
        # A login on a tuned node is held on housekeeping CPUs, and a top-level cgroup is not.
        everywhere = CpuSet.parse(files.read(f"{self._root}{ROOT}/cpuset.cpus.effective"))
        usable = everywhere or CpuSet.of(os.sched_getaffinity(0))
        unbalanced = CpuSet.parse(files.read(f"{self._root}/sys/devices/system/cpu/isolated"))
        free = list(usable - unbalanced - held)
        count = count or max(len(free), _LEAST_CPUS)
        if len(free) < count:
            raise NodetuneError(
                f"bench needs {count} load-balanced CPUs that no pod holds, and has {len(free)}"
            )
        return free[-count:]
