"""Reads and writes the CPU settings of pods' cgroups."""

from __future__ import annotations

import glob
import os

from nodetune.model.cpuset import CpuSet
from nodetune.model.pod import uid_of_cgroup
from nodetune.model.tiers import Setting
from nodetune.node.linux import files

ROOT = "/sys/fs/cgroup"


class Cgroups:
    def __init__(self, root: str = ROOT) -> None:
        self.root = root

    def exists(self, cgroup: str) -> bool:
        return os.path.isdir(f"{self.root}/{cgroup}")

    def of_pods(self) -> set[str]:
        folders = glob.glob(f"{self.root}/kubepods*/*/")
        qos_classes = [folder for folder in folders if not uid_of_cgroup(folder[:-1])]
        folders += [pod for folder in qos_classes for pod in glob.glob(f"{folder}*/")]
        return {f[len(self.root) + 1 : -1] for f in folders if uid_of_cgroup(f[:-1])}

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
        rows = (line.split() for line in files.read(f"{self.root}/{cgroup}/cpu.stat").splitlines())
        return {name: int(value) for name, value in rows}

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


def online_cpus(root: str = "") -> CpuSet:
    return CpuSet.parse(files.read(f"{root}/sys/devices/system/cpu/online"))


def is_runnable(thread: int) -> bool:
    # Reading its stat would wait for as long as it is starved inside exec.
    return "\nState:\tR" in files.read(f"/proc/{thread}/status")
