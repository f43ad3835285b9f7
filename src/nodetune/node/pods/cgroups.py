"""Reads and writes the CPU settings of pods' cgroups."""

from __future__ import annotations

import os
from collections.abc import Callable

from nodetune.model.cpuset import CpuSet
from nodetune.model.pod import uid_of_cgroup
from nodetune.model.tiers import Setting
from nodetune.node.linux import cgroup_files, files

ROOT = "/sys/fs/cgroup"


class Cgroups:
    def __init__(self, root: str = ROOT) -> None:
        self.root = root

    def exists(self, cgroup: str) -> bool:
        return os.path.isdir(f"{self.root}/{cgroup}")

    def of_pods(self) -> set[str]:
        return pod_cgroups(self.children)

    def children(self, cgroup: str) -> list[str]:
        """Return the names of the cgroups directly below one."""
        try:
            with os.scandir(f"{self.root}/{cgroup}") as entries:
                return [entry.name for entry in entries if entry.is_dir()]
        except OSError:
            return []

    def has_no_threads(self, cgroup: str) -> bool:
        """Return whether it is known to be empty. Threads cannot be listed under cgroup v1."""
        is_v1 = os.path.exists(f"{self.root}/{cgroup}/tasks")
        return not is_v1 and not self.threads(cgroup)

    def read(self, cgroup: str) -> Setting | None:
        weight = files.read(f"{self.root}/{cgroup}/cpu.weight")
        idle = files.read(f"{self.root}/{cgroup}/cpu.idle").strip() == "1"
        return Setting(max(1, int(weight)), idle) if weight.strip() else None

    def write(self, cgroup: str, setting: Setting) -> None:
        # Clearing cpu.idle resets the weight, and an idle group refuses one, so it goes second.
        files.write_setting(f"{self.root}/{cgroup}/cpu.idle", str(int(setting.idle)))
        if not setting.idle:
            files.write_setting(f"{self.root}/{cgroup}/cpu.weight", str(setting.weight))

    def cpus(self, cgroup: str) -> CpuSet:
        """Return its own cpuset, which is empty unless someone has set it."""
        return CpuSet.parse(files.read(f"{self.root}/{cgroup}/cpuset.cpus"))

    def write_cpus(self, cgroup: str, cpus: CpuSet) -> None:
        files.write_setting(f"{self.root}/{cgroup}/cpuset.cpus", str(cpus))

    def stat(self, cgroup: str) -> dict[str, int]:
        return cgroup_files.cpu_stat(f"{self.root}/{cgroup}")

    def with_descendants(self, cgroup: str) -> list[str]:
        return [folder[len(self.root) + 1 :] for folder, _, _ in os.walk(f"{self.root}/{cgroup}")]

    def threads(self, cgroup: str) -> list[int]:
        return self._members(cgroup, "cgroup.threads")

    def processes(self, cgroup: str) -> list[int]:
        return self._members(cgroup, "cgroup.procs")

    def _members(self, cgroup: str, listing: str) -> list[int]:
        return [
            int(member)
            for group in self.with_descendants(cgroup)
            for member in files.read(f"{self.root}/{group}/{listing}").split()
        ]


def pod_cgroups(names_in: Callable[[str], list[str]]) -> set[str]:
    """Return the cgroup of every pod, whether or not a runtime knows it or anything runs there.

    `names_in` lists the folder of a cgroup. Paths are below the root, with no leading slash.
    """
    kubelets = []
    for top in names_in(""):
        if "kubepods" in top:
            kubelets.append(top)
        else:  # a cgroupRoot adds a level, as does a controller of cgroup v1
            kubelets += [f"{top}/{name}" for name in names_in(top) if "kubepods" in name]
    found = set()
    for kubelet in kubelets:
        for name in names_in(kubelet):
            cgroup = f"{kubelet}/{name}"
            if uid_of_cgroup(name):  # a Guaranteed pod is beside the other QoS classes
                found.add(cgroup)
            else:
                found.update(f"{cgroup}/{pod}" for pod in names_in(cgroup) if uid_of_cgroup(pod))
    return found


def online_cpus(root: str = "") -> CpuSet:
    return CpuSet.parse(files.read(f"{root}/sys/devices/system/cpu/online"))
