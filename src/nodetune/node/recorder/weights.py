"""Tells where a neighbour won the CPU because of its tier."""

from __future__ import annotations

import posixpath
from functools import cached_property

from nodetune.model import paths
from nodetune.model.tiers import BATCH, CRITICAL, NORMAL, SYSTEM
from nodetune.node.pods.cgroups import ROOT, Cgroups
from nodetune.node.recorder.attribution import causes
from nodetune.node.recorder.attribution.causes import Culprit
from nodetune.node.recorder.pod_list import ListedPod, PodList
from nodetune.node.tiers.agent.originals import Originals

_RANKS = {BATCH: 0, NORMAL: 1, SYSTEM: 2, CRITICAL: 2}


class Weights:
    """The pods' weights at one reading, as multiples of the kubelet's."""

    def __init__(self, pods: PodList, root: str) -> None:
        self._pods, self._root = pods, root
        self._factors: dict[str, float] = {}

    def explain(self, culprit: Culprit, victim: ListedPod) -> Culprit:
        """Return the culprit, with tiers as its cause if the agent favours it over the victim."""
        rank = _RANKS.get(culprit.detail, -1) if culprit.cause == causes.NEIGHBOUR else -1
        if rank <= _RANKS[victim.tier] or not (other := self._pods.by_name.get(culprit.name)):
            return culprit
        # The kernel compares siblings only.
        if posixpath.dirname(other.cgroup) != posixpath.dirname(victim.cgroup):
            return culprit
        if 0 < self._factor(victim.cgroup) < self._factor(other.cgroup):
            return culprit._replace(cause=causes.TIERS)
        return culprit

    @cached_property
    def _originals(self) -> Originals:
        return Originals(self._root + paths.AGENT_ORIGINALS, self._root)

    def _factor(self, cgroup: str) -> float:
        """Return 0 where it is not known."""
        if cgroup not in self._factors:
            live = Cgroups(self._root + ROOT).read(cgroup)
            kubelets = live and self._originals.of(cgroup, live)
            self._factors[cgroup] = live.in_force / kubelets.in_force if live and kubelets else 0
        return self._factors[cgroup]
