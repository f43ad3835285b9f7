"""Container runtimes. To add one, subclass `Runtime` in a file here and list it in `RUNTIMES`.

`Runtime.nri_verdict` says whether NRI will accept the agent, given the node's files as they are.
"""

from __future__ import annotations

from nodetune.model import paths
from nodetune.model.snapshot import Snapshot
from nodetune.node.kubelet.flavour import Flavour
from nodetune.node.linux.collecting import add_files
from nodetune.node.linux.tree import Tree
from nodetune.node.runtime.containerd import Containerd, EmbeddedContainerd
from nodetune.node.runtime.crio import Crio
from nodetune.node.runtime.runtime import Runtime

RUNTIMES: tuple[type[Runtime], ...] = (EmbeddedContainerd, Containerd, Crio)


def collect(snapshot: Snapshot, tree: Tree, flavour: Flavour) -> None:
    """Add the unit and the configuration of every runtime to the snapshot."""
    add_files(snapshot, tree, paths.NRI_SOCKET_FILE)
    for kind in RUNTIMES:
        kind(snapshot, flavour).collect(tree)


def installed(snapshot: Snapshot, flavour: Flavour) -> list[Runtime]:
    return [runtime for kind in RUNTIMES if (runtime := kind(snapshot, flavour)).is_installed]


def detect(snapshot: Snapshot, flavour: Flavour, endpoint: str) -> Runtime | None:
    """Return the installed runtime at the kubelet's endpoint.

    A kubelet that has yet to join names none. A runtime that is in use then goes first.
    """
    found = installed(snapshot, flavour)
    if endpoint:
        return next((runtime for runtime in found if runtime.serves(endpoint)), None)
    return min(found, key=lambda runtime: not runtime.is_in_use, default=None)
