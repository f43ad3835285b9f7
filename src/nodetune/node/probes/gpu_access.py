"""Whether running containers may still open their GPUs.

Devices that the legacy hook injected are not in a container's specification, so the CPU manager's
next update of that container takes them away.
"""

from __future__ import annotations

import glob
import os
import signal
import time
from typing import TypedDict

from nodetune.node.function import node_function
from nodetune.node.linux import files, processes
from nodetune.node.pods.cgroups import Cgroups
from nodetune.node.pods.container import gpu_containers

_RECONCILE_S, _PATIENCE_S = 12, 20
_ALLOWED, _DENIED, _UNKNOWN = 0, 1, 2
_ALLOWED_BY_STATUS = {_ALLOWED: True, _DENIED: False}


class GpuAccess(TypedDict):
    name: str  # of a container
    allowed: bool | None  # None where the kernel was not asked


@node_function(takes_s=420)
def probe() -> list[GpuAccess]:
    """Return an answer for each container that has a GPU's device."""
    cgroups, found = Cgroups(), gpu_containers()
    if found:  # so that the CPU manager has made a pass over the youngest
        time.sleep(_RECONCILE_S)
    results: list[GpuAccess] = []
    for container, _ in found:
        for thread in cgroups.threads(container.cgroup)[:1]:
            group = processes.cgroup(f"/proc/{thread}")
            nodes = glob.glob(f"/proc/{thread}/root/dev/nvidia[0-9c]*")
            nodes = [node for node in nodes if not os.path.isdir(node)]
            if not (group and nodes):
                continue
            allowed = _ALLOWED_BY_STATUS.get(_ask_from_inside(cgroups.root + group, nodes))
            if allowed is not None or cgroups.threads(container.cgroup):
                results.append({"name": container.full_name, "allowed": allowed})
    return results


def _ask_from_inside(cgroup: str, nodes: list[str]) -> int:
    """The device filter belongs to the cgroup. access() consults it, but not the driver."""
    child = os.fork()
    if child == 0:
        answer = _UNKNOWN
        try:
            signal.alarm(_PATIENCE_S)  # the cgroup may be frozen
            files.write_setting(f"{cgroup}/cgroup.procs", str(os.getpid()))
            denied = [n for n in nodes if not os.access(n, os.R_OK | os.W_OK) and os.path.exists(n)]
            answer = _DENIED if denied else _ALLOWED
        finally:
            os._exit(answer)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
