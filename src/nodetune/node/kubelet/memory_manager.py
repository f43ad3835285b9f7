"""Compares the memory manager's checkpoint with the node's memory."""

from __future__ import annotations

import re

from nodetune.model.snapshot import Snapshot
from nodetune.node.kubelet.config import Kubelet, quantity
from nodetune.node.kubelet.documents import read_json

_NODES = "/sys/devices/system/node"
FILES = (f"{_NODES}/node*/meminfo", f"{_NODES}/node*/hugepages/*/nr_hugepages")


def fits_memory(kubelet: Kubelet) -> bool:
    """Return whether each NUMA node has the memory and huge pages that the checkpoint recorded.

    The kubelet exits on a difference of one page, and a new kernel or its arguments make one.
    """
    state = read_json(kubelet.snapshot, kubelet.memory_checkpoint_path).get("machineState")
    if not state:
        return True
    try:
        recorded = {
            (int(node), _page_bytes(kind)): table["total"]
            for node, entry in state.items()
            for kind, table in entry["memoryMap"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        return False
    return recorded == _totals(kubelet.snapshot)


def _page_bytes(kind: str) -> int:
    return 0 if kind == "memory" else int(quantity(kind.removeprefix("hugepages-")))


def _totals(snapshot: Snapshot) -> dict[tuple[int, int], int]:
    """Return the bytes by NUMA node and size of huge page. Size 0 stands for all of its memory."""
    totals = {}
    for path, text in snapshot.files.items():
        if node := re.fullmatch(rf"{_NODES}/node(\d+)/meminfo", path):
            total = re.search(r"MemTotal:\s*(\d+)", text)
            totals[int(node[1]), 0] = int(total[1]) << 10 if total else 0
        elif pool := re.fullmatch(rf"{_NODES}/node(\d+)/hugepages/\D*(\d+)kB/nr_hugepages", path):
            size = int(pool[2]) << 10
            totals[int(pool[1]), size] = size * int(text)
    return totals
