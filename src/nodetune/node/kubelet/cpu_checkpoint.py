"""Reads which CPUs the running kubelet's CPU manager has given to pods."""

from __future__ import annotations

import json

from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import NodetuneError


def exclusive_cpus(text: str) -> dict[str, CpuSet] | None:
    """Return the CPUs that each pod has to itself, by UID. None: the checkpoint is damaged."""
    try:
        state = json.loads(text)
        entries = (state.get("entries") or {}) if state["policyName"] else {}
        return {uid: CpuSet.union(map(CpuSet.parse, pod.values())) for uid, pod in entries.items()}
    except (ValueError, KeyError, TypeError, AttributeError, NodetuneError):
        return None
