"""The agent's status.json, which tells `status`, `verify` and the metrics what it is doing."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

from nodetune.model import documents, paths
from nodetune.model.errors import InputError
from nodetune.model.pod import Pod
from nodetune.model.tiers import RAISE
from nodetune.node.tiers.tier_mode import Mode

# An agent that writes no mode has only the one.
_UNSTATED_MODE = Mode(RAISE, "the agent is from a release that always raises weights")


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
            tiers = [row.pop("tier") for row in stored["pods"]]
            return cls(
                stored["attached"],
                list(zip([Pod(**row) for row in stored["pods"]], tiers)),
                Mode(*stored.get("mode", _UNSTATED_MODE)),
                list(stored.get("resizing", [])),
                list(stored.get("warnings", [])),
                list(stored.get("stopping", [])),
                dict(stored.get("starved_threads", {})),
            )
        except (InputError, AttributeError, KeyError, TypeError, ValueError):
            return None

    def dump(self) -> str:
        pods = [{**asdict(pod), "tier": tier} for pod, tier in self.pods]
        return json.dumps({"version": documents.VERSION, **vars(self), "pods": pods})
