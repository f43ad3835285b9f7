"""The benchmark's own cgroups. Nodes have cgroup v2, but development machines may have v1."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from nodetune.model.errors import NodetuneError
from nodetune.node.bench.layout import Group
from nodetune.node.linux import files, processes
from nodetune.node.pods.cgroups import ROOT, Cgroups

_PERIOD_US = 100_000
_REMOVAL_DEADLINE_S = 30


class Hierarchy:
    def __init__(self) -> None:
        self.unified = os.path.exists(f"{ROOT}/cgroup.controllers")
        own = processes.parse_cgroups(files.read("/proc/self/cgroup")).get("cpu", "")
        # Under v2 a cgroup that holds processes, as ours does, can have no weighted children.
        parent = ROOT if self.unified else f"{ROOT}/cpu{own}".rstrip("/")
        self.top = f"{parent}/nodetune-bench-{os.getpid()}"

    def create_top(self) -> None:
        try:
            os.mkdir(self.top)
        except OSError as error:
            raise NodetuneError(
                f"cannot create the cgroup {self.top}: {error.strerror}", hint="bench needs root"
            ) from None
        if not os.path.exists(f"{self.top}/cpu.idle"):
            raise NodetuneError("bench needs the cpu controller with cpu.idle, as in Linux 5.15+")
        self._delegate(self.top)

    def create(self, group: Group) -> None:
        folder = f"{self.top}/{group.path}"
        os.mkdir(folder)
        if not group.role:
            self._delegate(folder)
        self.configure(group)

    def configure(self, group: Group) -> None:
        folder = f"{self.top}/{group.path}"
        quota = int((group.limit or 0) * _PERIOD_US)
        if self.unified:
            Cgroups(self.top).write(group.path, group.setting)
            files.write_setting(f"{folder}/cpu.max", f"{quota or 'max'} {_PERIOD_US}")
            return
        files.write_setting(f"{folder}/cpu.idle", str(int(group.setting.idle)))
        if not group.setting.idle:
            # The same conversion that the kernel makes of a v2 weight.
            files.write_setting(f"{folder}/cpu.shares", str(round(group.setting.weight * 10.24)))
        files.write_setting(f"{folder}/cpu.cfs_quota_us", str(quota or -1))

    def join(self, group: Group, pid: int = 0) -> None:
        files.write_setting(f"{self.top}/{group.path}/cgroup.procs", str(pid or os.getpid()))
        os.sched_setaffinity(pid, group.cpus)

    def move_threads(self, group: Group) -> None:
        listing = f"{self.top}/{group.path}/{'cgroup.threads' if self.unified else 'tasks'}"
        for thread in files.read(listing).split():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), group.cpus)

    def kill(self, folder: str) -> None:
        for pid in files.read(f"{folder}/cgroup.procs").split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    def clear(self, *, keep_top: bool) -> None:
        """End the processes in our cgroups, which are all ours, and remove the cgroups."""
        deadline = time.monotonic() + _REMOVAL_DEADLINE_S
        while folders := [
            f for f, _, _ in os.walk(self.top, topdown=False) if not (keep_top and f == self.top)
        ]:
            if time.monotonic() > deadline:
                raise NodetuneError(f"cannot remove the cgroup {folders[0]}")
            for folder in folders:
                with contextlib.suppress(OSError):
                    self.kill(folder)
                    os.rmdir(folder)
            time.sleep(0.005)

    def _delegate(self, folder: str) -> None:
        if self.unified:
            files.write_setting(f"{folder}/cgroup.subtree_control", "+cpu")
