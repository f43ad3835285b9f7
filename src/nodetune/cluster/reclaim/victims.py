"""Chooses the fewest idle pods whose eviction lets a waiting pod fit."""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

from nodetune.cluster.fit import NodeShape, mismatches
from nodetune.cluster.objects import ApiNode, ApiPod, DisruptionBudget
from nodetune.model.gpu_rule import holds_gpu

# Every set of these is tried, which a node of shared GPUs could make endless.
_MOST_CANDIDATES = 10


class Choice(NamedTuple):
    preemptor: ApiPod
    node: str
    victims: tuple[ApiPod, ...]

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.victims))} on {self.node}, for {self.preemptor}"


def choose(
    preemptor: ApiPod,
    nodes: Iterable[tuple[ApiNode, Sequence[ApiPod]]],
    evictable: Callable[[ApiPod], bool],
    budgets: Sequence[DisruptionBudget],
) -> Choice | None:
    """Return the cheapest eviction, or None if none helps or terminating pods will make room."""
    choices = []
    for node, pods in nodes:
        staying = [pod for pod in pods if not pod.terminating]
        found = mismatches(preemptor, NodeShape.of(node, staying))
        if not found:
            return None
        if any(pod.unreadable for pod in staying):
            continue
        if any(holds_gpu(mismatch.lacks) for mismatch in found):
            idle = [p for p in staying if evictable(p) and all(b.permits([p]) for b in budgets)]
            if victims := _smallest_set(preemptor, node, staying, idle, budgets):
                choices.append(Choice(preemptor, node.name, victims))
    return min(choices, key=lambda choice: (_cost(choice.victims), choice.node), default=None)


def _smallest_set(
    preemptor: ApiPod,
    node: ApiNode,
    pods: list[ApiPod],
    idle: list[ApiPod],
    budgets: Sequence[DisruptionBudget],
) -> tuple[ApiPod, ...]:
    def fits_without(victims: Iterable[ApiPod]) -> bool:
        gone = {victim.uid for victim in victims}
        return not mismatches(
            preemptor, NodeShape.of(node, (pod for pod in pods if pod.uid not in gone))
        )

    candidates = sorted(idle, key=lambda pod: (-pod.gpus, pod.priority, str(pod)))
    del candidates[_MOST_CANDIDATES:]
    if not (candidates and fits_without(candidates)):
        return ()
    for size in range(1, len(candidates) + 1):
        for victims in sorted(combinations(candidates, size), key=_cost):
            if all(budget.permits(victims) for budget in budgets) and fits_without(victims):
                return victims
    return ()


def _cost(victims: Sequence[ApiPod]) -> tuple[int, int, int]:
    return len(victims), max(pod.priority for pod in victims), sum(pod.gpus for pod in victims)
