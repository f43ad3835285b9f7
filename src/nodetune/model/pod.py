"""A pod, as far as a node can see it without the API server."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_POD_CGROUP = re.compile(r"pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})(?:\.slice)?$")


@dataclass(frozen=True)
class Pod:
    uid: str
    namespace: str
    name: str
    cgroup: str  # below the cgroup root, without a leading slash
    labels: dict[str, str]
    static: bool = False
    gpus: list[str] = field(default_factory=list)  # each by its `gpu_rule.gpu_name`

    @property
    def has_gpu(self) -> bool:
        return bool(self.gpus)

    @property
    def qos(self) -> str:
        if "besteffort" in self.cgroup:
            return "BestEffort"
        return "Burstable" if "burstable" in self.cgroup else "Guaranteed"


def uid_of_cgroup(cgroup: str) -> str | None:
    match = _POD_CGROUP.search(cgroup)
    return match[1].replace("_", "-") if match else None


def uid_above(cgroup: str) -> str | None:
    """Return the UID of the pod that a cgroup is, or lies in."""
    return next(filter(None, map(uid_of_cgroup, cgroup.split("/"))), None)


def is_static(uid: str) -> bool:
    """The kubelet makes a static pod's UID from a hash, without dashes."""
    return "-" not in uid


def cgroup_of_parent(parent: str) -> str:
    """Return the path for a runtime's cgroup parent, which is a path or a systemd slice name."""
    name = parent.rpartition("/")[2]
    if not name.endswith(".slice"):
        return parent.strip("/")
    parts = name[: -len(".slice")].split("-")
    return "/".join("-".join(parts[: depth + 1]) + ".slice" for depth in range(len(parts)))
