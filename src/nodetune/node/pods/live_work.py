"""Asks the runtime and the GPU driver what the node's files cannot tell about its work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nodetune.model.errors import NodetuneError
from nodetune.node.linux import commands
from nodetune.node.linux.tree import Tree
from nodetune.node.pods import listing
from nodetune.node.pods.work import DAEMON_SET_LABELS

_OPERATOR_ROOT = "/run/nvidia/driver"
_TIMEOUT_S = 60


def _run(command: list[str]) -> str:
    return commands.run(command, _TIMEOUT_S)


@dataclass(frozen=True)
class NodePrograms:
    tree: Tree
    run: Callable[[list[str]], str] = _run

    def daemon_set_sandboxes(self) -> set[str]:
        labelled = ",".join(f'labels."{label}"' for label in DAEMON_SET_LABELS)
        # containerd is down while its own start hook asks.
        client = [*listing.ctr(), "--connect-timeout=3s"]
        return set(self.run([*client, "containers", "list", "--quiet", labelled]).split())

    def cuda_processes(self) -> set[str]:
        query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
        if "nvidia-smi" in self.tree.names(f"{_OPERATOR_ROOT}/usr/bin"):
            query = ["chroot", _OPERATOR_ROOT, *query]
        pids = set(self.run(query).split())
        if not all(map(str.isdigit, pids)):
            raise NodetuneError("nvidia-smi does not say which processes use it")
        return pids
