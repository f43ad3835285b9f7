"""Takes a snapshot of the running node. It changes nothing."""

from __future__ import annotations

import fnmatch
import os
import re
from functools import cached_property

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.model.snapshot import Snapshot
from nodetune.model.snapshot_facts import SnapshotFacts
from nodetune.node.function import node_function
from nodetune.node.kubelet import flavours
from nodetune.node.linux import commands, files, host_load
from nodetune.node.linux.hardware import collect_hardware
from nodetune.node.linux.irq_affinity import managed_irqs
from nodetune.node.linux.reads import MANAGED_IRQS, Reads
from nodetune.node.linux.service import Service
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.live_work import NodePrograms
from nodetune.node.pods.work import Work
from nodetune.node.runtime import runtimes
from nodetune.node.snapshots import preflight_facts
from nodetune.node.snapshots.collect import collect

_NVIDIA_SMI = paths.GPU_PERSISTENCE.partition("/*")[0]


class LiveRoot(Folder):
    """The node's files, with `paths.GPU_PERSISTENCE`. It runs nvidia-smi only if that is read."""

    def _names(self, resolved: str) -> list[str]:
        return list(self._modes) if resolved == _NVIDIA_SMI else super()._names(resolved)

    def _read(self, resolved: str) -> bytes | None:
        if fnmatch.fnmatch(resolved, paths.GPU_PERSISTENCE):
            return self._modes.get(resolved.split("/")[2])
        return super()._read(resolved)

    @cached_property
    def _modes(self) -> dict[str, bytes]:
        query = ["nvidia-smi", "--query-gpu=pci.bus_id,persistence_mode", "--format=csv,noheader"]
        try:
            rows = re.findall(r"(\w{4}:\w\w:\w\w\.\w), (\w+abled)", commands.run(query, 60))
        except NodetuneError:
            return {}
        return {address.lower(): mode.encode() for address, mode in rows}


@node_function()
def snapshot(reads: Reads) -> Snapshot:
    root = Folder("/")
    meter = host_load.Meter(root)
    taken = read_snapshot(reads)
    taken.facts.update(preflight_facts.read(root, reads, taken, meter))
    taken.facts.update(ask_programs(taken))
    return taken


@node_function()
def hardware() -> Snapshot:
    return collect_hardware(Folder("/"))


def work() -> Work:
    root = Folder("/")
    return Work.read(root, NodePrograms(root))


def read_snapshot(reads: Reads) -> Snapshot:
    """Take a snapshot without the kubelet's and the runtime's answers, which are slow."""
    root = LiveRoot("/")
    taken = collect(root, reads, NodePrograms(root))
    taken.facts["root"] = os.geteuid() == 0
    taken.facts["processor"] = os.uname().machine
    grub_folder = "/boot/grub2" if os.path.isdir("/boot/grub2") else "/boot/grub"
    taken.facts["boot_mount"] = files.mount_of(grub_folder)
    # A plain file would keep what is written to ask.
    if MANAGED_IRQS in reads.questions and files.mount_of("/proc/irq")[1] == "proc":
        taken.facts["managed_irqs"] = managed_irqs()
    return taken


def ask_programs(taken: Snapshot) -> SnapshotFacts:
    facts = SnapshotFacts()
    flavour = flavours.detect(taken)
    if service := Service.read(taken, flavour.unit):
        words = [*taken.facts["kubelet_command"], *service.command]
        program = next((w for w in words if w.endswith(f"/bin/{flavour.program}")), "kubelet")
        try:
            facts["kubelet_version"] = commands.run([program, "--version"], 60).strip()
        except NodetuneError:
            facts["kubelet_version"] = ""
    for installed in runtimes.installed(taken, flavour):
        facts.update(installed.ask(lambda command: commands.run(command, 60)))
    return facts
