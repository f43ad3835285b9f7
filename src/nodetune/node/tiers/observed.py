"""What `observation` reports of the pods. `status --json` prints their rows as they are."""

from __future__ import annotations

from typing import TypedDict

from nodetune.model.tiers import Setting
from nodetune.node.pods.pod_usage import PodFigures


class PodPlace(TypedDict):
    placement: str | None  # its CPUs, where it is kept on fewer than the shared ones
    wanted_placement: str | None
    placement_reason: str | None
    far_from_gpus: str | None


class ObservedPod(PodFigures, PodPlace):
    uid: str
    namespace: str
    name: str
    cgroup: str
    qos: str
    gpu: bool
    tier: str
    exclusive: bool
    warning: str | None  # always None, but a documented key
    # Only a critical pod is rated.
    protection: str | None
    reason: str | None
    fix: str | None


class TierSetting(TypedDict):
    """What the policy needs to work out a pod's setting, and the setting that it has."""

    name: str
    tier: str
    qos: str
    kubelet_weight: int | None
    live: Setting | None
    resizing: bool
    stopping: bool
    starved_threads: int


class Observation(TypedDict):
    agent: str  # "attached", "degraded" or "not running"
    tier_mode: str | None
    tier_mode_reason: str | None
    warnings: list[str]
    runnable: int  # threads, on the whole node
    pods: list[ObservedPod]
    knows_shared_pool: bool
    pods_changed: bool  # since the last observation
    unidentified_pods: list[str]  # cgroups
    tier_settings: dict[str, TierSetting]  # by cgroup


class ObservedWindow(Observation):
    unseen_pods: list[str]  # the UIDs of those that ran throughout and have no row
