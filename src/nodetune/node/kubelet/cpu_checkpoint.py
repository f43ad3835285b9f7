"""Reads the checkpoint in which the kubelet's CPU manager keeps the CPUs that it has given out."""

from __future__ import annotations

import json
from dataclasses import dataclass

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import NodetuneError
from nodetune.node.linux import files

FILE_NAME = "cpu_manager_state"


@dataclass(frozen=True)
class CpuCheckpoint:
    policy: str  # none or static
    shared: CpuSet | None  # the pool that pods share; None where the file does not say
    exclusive: dict[str, CpuSet]  # the CPUs that each pod has to itself, by UID


def parse(text: str) -> CpuCheckpoint | None:
    """Return None for a checkpoint that is empty or damaged."""
    try:
        state = json.loads(text)
        policy = state["policyName"]
        shared = CpuSet.parse(state["defaultCpuSet"]) if "defaultCpuSet" in state else None
        exclusive = {}
        for uid, containers in (state.get("entries") or {}).items():
            exclusive[uid] = CpuSet.union(map(CpuSet.parse, containers.values()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, NodetuneError):
        return None
    return CpuCheckpoint(policy, shared, exclusive) if policy else None


def held_by_pods(path: str) -> CpuSet:
    """Return the CPUs that pods have to themselves. Raises NodetuneError for a damaged file."""
    text = files.read(path)
    if not text:
        return CpuSet()
    found = parse(text)
    if found is None:
        raise NodetuneError(f"{path} is damaged, so the tenants' CPUs are unknown")
    return CpuSet.union(found.exclusive.values())
