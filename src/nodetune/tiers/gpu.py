"""Whether a container was allocated a GPU."""

from __future__ import annotations

import re
from collections.abc import Iterable

# Images set these words themselves; only an allocation names devices.
_NOT_AN_ALLOCATION = ("", "all", "none", "void")


def has_gpu(environment: Iterable[str], devices: Iterable[str], cdi_names: Iterable[str]) -> bool:
    visible = dict(entry.partition("=")[::2] for entry in environment).get("NVIDIA_VISIBLE_DEVICES")
    if visible is not None and visible.lower() not in _NOT_AN_ALLOCATION:
        return True
    nodes = list(devices)
    # A privileged container gets every device of the host, the kernel's log among them.
    privileged = "/dev/kmsg" in nodes
    if not privileged and any(re.fullmatch(r"/dev/(nvidia\d+|kfd)", node) for node in nodes):
        return True
    return any(re.search(r"(nvidia|amd)\.com/(gpu|claim)=(?!all$)", name) for name in cdi_names)
