"""Reads the running node's details, with what its processes and GPU containers have."""

from __future__ import annotations

import contextlib
import glob
import os
import re

from nodetune.model.snapshot import Snapshot
from nodetune.model.snapshot_facts import ContainerLimits
from nodetune.node.datapath.details import collect_details
from nodetune.node.function import node_function
from nodetune.node.linux import files
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.cgroups import Cgroups
from nodetune.node.pods.container import gpu_containers

# The kernel keeps 15 characters of a name.
_FABRIC_MANAGER = "nv-fabricmanage"
_CAP_IPC_LOCK = 1 << 14


@node_function()
def details() -> Snapshot:
    snapshot = collect_details(Folder("/"))
    names = (files.read(path).strip() for path in glob.glob("/proc/[0-9]*/comm"))
    snapshot.facts.update({"live": True, "fabric_manager": _FABRIC_MANAGER in names})
    found = snapshot.facts.setdefault("gpu_containers", [])
    for container, _ in gpu_containers():
        for thread in Cgroups().threads(container.cgroup)[:1]:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                found.append({"name": container.full_name, **limits_of(f"/proc/{thread}")})
    return snapshot


def limits_of(process: str) -> ContainerLimits:
    """Return what a container's process has of what GPU libraries need."""
    with open(f"{process}/limits") as limits, open(f"{process}/status") as status:
        memlock = re.search(r"Max locked memory +(\d+)", limits.read())
        capabilities = re.search(r"CapEff:\s*(\w+)", status.read())
    shm, devices = os.statvfs(f"{process}/root/dev/shm"), f"{process}/root/dev"
    return {
        "memlock": int(memlock[1]) if memlock else None,
        "ipc_lock": bool(capabilities and int(capabilities[1], 16) & _CAP_IPC_LOCK),
        "shm_bytes": shm.f_blocks * shm.f_frsize,
        "shm_used": shm.f_blocks > shm.f_bfree,
        "rdma": bool(glob.glob(f"{devices}/infiniband/uverbs*")),
        "gpus": len(glob.glob(f"{devices}/nvidia[0-9]*") or glob.glob(f"{devices}/dri/renderD*")),
    }
