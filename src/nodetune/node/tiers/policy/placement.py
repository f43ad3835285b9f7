"""The policy `gpu-local`: which of the shared CPUs each pod is kept on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from nodetune.model.cpuset import CpuSet
from nodetune.model.tiers import BATCH, CRITICAL


class Pool(NamedTuple):
    """The CPUs that the kubelet lets every pod share."""

    cpus: CpuSet
    reserved: CpuSet  # those of them that it never gives to one pod
    can_shrink: bool  # it gives Guaranteed pods CPUs to themselves

    @property
    def is_safe(self) -> bool:
        """Whether a pod can be kept on some of them. See `_with_a_reserved_cpu`."""
        return bool(self.reserved) or not self.can_shrink


class Candidate(NamedTuple):
    tier: str
    request: float  # in CPUs
    limit: float | None = None
    near: CpuSet | None = None  # the CPUs near its GPUs: None without any, and empty if unknown
    exclusive: bool = False


class Placement(NamedTuple):
    cpus: CpuSet | None  # None leaves it every shared CPU
    reason: str


def placements(pods: Mapping[str, Candidate], pool: Pool | None) -> dict[str, Placement]:
    """Return the placement of each critical pod with a GPU, and of each batch pod."""
    with_gpus = {key: p for key, p in pods.items() if p.tier == CRITICAL and p.near is not None}
    batch = {key: pod for key, pod in pods.items() if pod.tier == BATCH}
    if pool is None or not pool.is_safe:
        reason = "the shared pool has no reserved CPU" if pool else "the shared pool is not known"
        return dict.fromkeys([*with_gpus, *batch], Placement(None, reason))
    found: dict[str, Placement] = {}
    requested: dict[CpuSet, float] = {}
    claimed = CpuSet()
    # Those with the least choice go first.
    for key, pod in sorted(with_gpus.items(), key=lambda item: (len(item[1].near or ()), item[0])):
        near = pod.near or CpuSet()
        taken = sum(cpus for others, cpus in requested.items() if others & near)
        found[key] = _near_its_gpus(pod, near, pool, taken)
        if found[key].cpus:
            requested[near] = requested.get(near, 0) + pod.request
        if found[key].cpus or pod.exclusive:
            claimed |= near
    of_batch = sum(pod.request for pod in batch.values() if not pod.exclusive)
    away = _away_from(claimed, pool, of_batch)
    room = _room(pool.cpus - claimed, pool)
    for key, pod in batch.items():
        found[key] = _for_batch(pod, away, room)
    return found


def _near_its_gpus(pod: Candidate, near: CpuSet, pool: Pool, taken: float) -> Placement:
    room = _room(near, pool)
    if pod.exclusive:
        return Placement(None, "the kubelet gave it CPUs to itself")
    if not near:
        return Placement(None, "the NUMA node of its GPU is not known")
    if pool.cpus <= near:
        return Placement(None, "every shared CPU is near its GPUs")
    if not room or pod.request + taken > room:
        who = "it and other GPU pods request" if room and pod.request <= room else "it requests"
        return Placement(None, f"{who} more than the {room} shared CPUs near its GPUs")
    if pod.limit and pod.limit > room:
        return Placement(None, f"its limit is over the {room} shared CPUs near its GPUs")
    return Placement(_with_a_reserved_cpu(near & pool.cpus, pool), "near its GPUs")


def _away_from(claimed: CpuSet, pool: Pool, request: float) -> Placement:
    """Return the placement of batch pods that request this much together."""
    room = _room(pool.cpus - claimed, pool)
    if not claimed & pool.cpus:
        return Placement(None, "no GPU pod needs the CPUs")
    if not room or request > room:
        return Placement(None, "there is no room for batch pods away from the GPU pods")
    return Placement(_with_a_reserved_cpu(pool.cpus - claimed, pool), "away from the GPU pods")


def _for_batch(pod: Candidate, away: Placement, room: int) -> Placement:
    if pod.exclusive:
        return Placement(None, "the kubelet gave it CPUs to itself")
    if pod.near is not None:
        return Placement(None, "it has a GPU of its own")
    if away.cpus and pod.limit and pod.limit > room:
        return Placement(None, f"its limit is over the {room} shared CPUs away from the GPU pods")
    return away


def _room(cpus: CpuSet, pool: Pool) -> int:
    return len(cpus & pool.cpus - pool.reserved)


def _with_a_reserved_cpu(cpus: CpuSet, pool: Pool) -> CpuSet:
    """Add a CPU that no Guaranteed pod can be given.

    A container whose cpuset shares no CPU with its pod's runs on the pod's. So if Guaranteed pods
    took all of these while the agent was down, it would run on their exclusive CPUs.
    """
    if cpus & pool.reserved or not pool.can_shrink:
        return cpus
    return cpus | CpuSet.of([pool.reserved.last])
