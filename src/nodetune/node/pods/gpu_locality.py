"""Finds the CPUs near a GPU, by the name under which the kubelet allocated it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable

from nodetune.model.cpuset import CpuSet
from nodetune.model.gpu_rule import pci_address
from nodetune.model.snapshot import to_text
from nodetune.node.linux.tree import Tree
from nodetune.node.pods.gpu_allocations import PCI_DEVICES, GpuAllocations

_NODES = "/sys/devices/system/node"


def pci_addresses(tree: Tree) -> dict[str, str]:
    """Return the address of each GPU by its plain names, for `gpu_rule.pci_address`."""
    found = {}
    for index, path in enumerate(tree.glob("/proc/driver/nvidia/gpus/*/information")):
        about = dict(re.findall(r"(?m)^(GPU UUID|Device Minor):\s*(\S+)", _text(tree, path)))
        names = about.get("GPU UUID", ""), f"/dev/nvidia{about.get('Device Minor')}", str(index)
        found.update(dict.fromkeys(filter(None, names), path.split("/")[-2].lower()))
    for folder in tree.glob("/sys/class/drm/renderD*"):
        if device := tree.link(f"{folder}/device"):
            found[f"/dev/dri/{posixpath.basename(folder)}"] = posixpath.basename(device)
    return found


def cpus_near(tree: Tree, names: Iterable[str]) -> CpuSet:
    """Return the CPUs of the GPUs' NUMA nodes, or none unless each GPU's node is known."""
    lists = {path: CpuSet.parse(_text(tree, path)) for path in tree.glob(f"{_NODES}/node*/cpulist")}
    if len(with_cpus := [cpus for cpus in lists.values() if cpus]) == 1:
        return with_cpus[0]
    reported, found = GpuAllocations(tree).numa_nodes, []
    for name in names:
        nodes = reported.get(name) or [_node_in_sysfs(tree, name)]
        found.append(CpuSet.union(lists.get(f"{_NODES}/node{n}/cpulist", CpuSet()) for n in nodes))
    return CpuSet.union(found) if all(found) else CpuSet()


def cpus_farthest_from(tree: Tree, cpus: CpuSet) -> CpuSet:
    """Return the CPUs of the NUMA nodes at the greatest distance, or none if there is no other."""
    numbers = sorted(int(name[4:]) for name in tree.names(_NODES) if re.fullmatch(r"node\d+", name))
    lists = [CpuSet.parse(_text(tree, f"{_NODES}/node{number}/cpulist")) for number in numbers]
    own = next((number for number, listed in zip(numbers, lists) if listed & cpus), None)
    distances = map(int, _text(tree, f"{_NODES}/node{own}/distance").split())
    others = [(far, listed) for far, listed in zip(distances, lists) if listed - cpus]
    most = max((far for far, _ in others), default=0)
    return CpuSet.union(listed for far, listed in others if far == most)


def _node_in_sysfs(tree: Tree, name: str) -> str:
    address = pci_address(name, pci_addresses(tree))
    return _text(tree, f"{PCI_DEVICES}/{address}/numa_node").strip() if address else ""


def _text(tree: Tree, path: str) -> str:
    return to_text(tree.read(path) or b"")
