"""Takes a snapshot of the running node. It only reads."""

from __future__ import annotations

import os
import re
from dataclasses import asdict
from typing import Any

from nodetune.errors import NodetuneError
from nodetune.model.collect import (
    CONTAINERD,
    KUBELET,
    collect,
    collect_hardware,
    containerd_command,
)
from nodetune.model.service import Service
from nodetune.model.snapshot import Snapshot
from nodetune.model.tree import Folder
from nodetune.node import commands, files

_ROOT = Folder("/")


def snapshot() -> dict[str, Any]:
    taken = take()
    taken.facts.update(_ask_programs(taken))
    return asdict(taken)


def hardware() -> dict[str, Any]:
    return asdict(collect_hardware(_ROOT))


def take() -> Snapshot:
    """Everything but the answers of other programs, which are slow to start."""
    taken = collect(_ROOT)
    taken.facts["root"] = os.geteuid() == 0
    taken.facts["kubelet_command"] = _kubelet_command()
    taken.facts["read_only_irqs"] = [
        int(irq)
        for irq in taken.children("/proc/irq")
        if irq.isdigit() and _is_read_only(f"/proc/irq/{irq}/smp_affinity_list")
    ]
    return taken


def _is_read_only(path: str) -> bool:
    try:
        return not os.stat(path).st_mode & 0o200
    except OSError:
        return False


def _kubelet_command() -> list[str]:
    for procs in _ROOT.glob(f"/sys/fs/cgroup/*.slice/{KUBELET}/cgroup.procs"):
        for pid in files.read(procs).split():
            command = files.read(f"/proc/{pid}/cmdline").split("\0")[:-1]
            if command and os.path.basename(command[0]) == "kubelet":
                return command
    return []


def _ask_programs(taken: Snapshot) -> dict[str, str]:
    facts = {}
    if kubelet := Service.read(taken, KUBELET):
        words = [*taken.facts["kubelet_command"], *kubelet.command]
        program = next((word for word in words if word.endswith("/bin/kubelet")), "kubelet")
        try:
            facts["kubelet_version"] = commands.run([program, "--version"], 60).strip()
        except NodetuneError:
            facts["kubelet_version"] = ""
    if (containerd := Service.read(taken, CONTAINERD)) and containerd.command:
        # The dump can hold registry passwords, so only this one answer leaves the node.
        try:
            dump = commands.run([*containerd_command(taken, containerd), "config", "dump"], 60)
            match = re.search(r"""(?s)nri\.v1\.nri["']\][^[]*?\bdisable = (\w+)""", dump)
            facts["nri"] = {"true": "off", "false": "on"}[match[1]] if match else "absent"
        except NodetuneError:
            facts["nri"] = "broken"
    return facts
