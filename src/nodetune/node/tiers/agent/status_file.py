"""The agent's status.json, which tells `status`, `verify` and the metrics what it is doing."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from nodetune.model import documents, paths
from nodetune.model.errors import InputError
from nodetune.model.pod import Pod
from nodetune.node.tiers.tier_mode import Mode


@dataclass(frozen=True)
class AgentStatus:
    attached: bool
    pods: list[tuple[Pod, str]]  # each with its tier
    mode: Mode
    resizing: list[str] = field(default_factory=list)  # cgroups
    warnings: list[str] = field(default_factory=list)
    stopping: list[str] = field(default_factory=list)  # batch pods' cgroups
    starved_threads: dict[str, int] = field(default_factory=dict)  # by batch pods' cgroups

    @classmethod
    def load(cls, text: str) -> AgentStatus | None:
        """Return None if the file is empty or damaged."""
        try:
            stored = documents.load(text, paths.AGENT_STATUS)
            return cls(
                stored["attached"],
                [(_pod_of(row), row["tier"]) for row in stored["pods"]],
                Mode(*stored["mode"]),
                list(stored["resizing"]),
                list(stored["warnings"]),
                # The last release's agent, which runs until an apply, writes neither.
                list(stored.get("stopping", [])),
                dict(stored.get("starved_threads", {})),
            )
        except (InputError, AttributeError, KeyError, TypeError, ValueError):
            return None

    def dump(self) -> str:
        pods = [{**asdict(pod), "has_gpu": pod.has_gpu, "tier": tier} for pod, tier in self.pods]
        return json.dumps({"version": documents.VERSION, **vars(self), "pods": pods})


def _pod_of(row: dict[str, Any]) -> Pod:
    return Pod(**{each.name: row[each.name] for each in fields(Pod)})
