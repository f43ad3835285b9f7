"""The kubelet's flags as settings. A flag replaces the files' value, but feature gates merge."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

Arguments = Sequence[tuple[str, str]]


def is_true(value: object) -> bool:
    """Read a boolean as Go does."""
    return str(value) in ("1", "t", "T", "true", "True", "TRUE")


def _text(values: list[str]) -> str:
    return values[-1]


def _number(values: list[str]) -> int | str:
    return int(values[-1]) if re.fullmatch(r"-?[0-9]{1,18}", values[-1]) else values[-1]


def _switch(values: list[str]) -> bool:
    return is_true(values[-1] or "true")


def _list(values: list[str]) -> list[str]:
    return [item for value in values for item in value.split(",") if item]


def _one_pair_each(values: list[str]) -> dict[str, str]:
    pairs = (value.partition("=") for value in values)
    return {name.strip(): value.strip() for name, _, value in pairs}


def _pairs(values: list[str]) -> dict[str, str]:
    return _one_pair_each(_list(values))


def _thresholds(values: list[str]) -> dict[str, str]:
    return _pairs([value.replace("<", "=") for value in values])


def _gates(values: list[str]) -> dict[str, bool]:
    return {name: is_true(value) for name, value in _pairs(values).items()}


def _reservations(values: list[str]) -> list[dict[str, Any]]:
    found = re.findall(r"([0-9]+):([^;]*)", ";".join(values))
    return [{"numaNode": int(node), "limits": _pairs([limits])} for node, limits in found]


# Each reader takes every value that its flag was given.
_SETTINGS: dict[str, tuple[str, Callable[[list[str]], Any]]] = {
    "cpuManagerPolicy": ("cpu-manager-policy", _text),
    "cpuManagerPolicyOptions": ("cpu-manager-policy-options", _one_pair_each),
    "reservedSystemCPUs": ("reserved-cpus", _text),
    "topologyManagerPolicy": ("topology-manager-policy", _text),
    "topologyManagerScope": ("topology-manager-scope", _text),
    "topologyManagerPolicyOptions": ("topology-manager-policy-options", _pairs),
    "systemReservedCgroup": ("system-reserved-cgroup", _text),
    "kubeReservedCgroup": ("kube-reserved-cgroup", _text),
    "systemReserved": ("system-reserved", _pairs),
    "kubeReserved": ("kube-reserved", _pairs),
    "enforceNodeAllocatable": ("enforce-node-allocatable", _list),
    "evictionHard": ("eviction-hard", _thresholds),
    "featureGates": ("feature-gates", _gates),
    "staticPodPath": ("pod-manifest-path", _text),
    "memoryManagerPolicy": ("memory-manager-policy", _text),
    "reservedMemory": ("reserved-memory", _reservations),
    "maxPods": ("max-pods", _number),
    "podsPerCore": ("pods-per-core", _number),
    "cgroupRoot": ("cgroup-root", _text),
    "cgroupsPerQOS": ("cgroups-per-qos", _switch),
    "containerRuntimeEndpoint": ("container-runtime-endpoint", _text),
    "address": ("address", _text),
    "port": ("port", _number),
    "healthzPort": ("healthz-port", _number),
    "healthzBindAddress": ("healthz-bind-address", _text),
    "serializeImagePulls": ("serialize-image-pulls", _switch),
    "protectKernelDefaults": ("protect-kernel-defaults", _switch),
    # The rest are here because their flags are not named as they are.
    "imageGCHighThresholdPercent": ("image-gc-high-threshold", _number),
    "imageGCLowThresholdPercent": ("image-gc-low-threshold", _number),
    "imageMinimumGCAge": ("minimum-image-ttl-duration", _text),
    "eventRecordQPS": ("event-qps", _number),
    "registryPullQPS": ("registry-qps", _number),
    "resolvConf": ("resolv-conf", _text),
    "staticPodURL": ("manifest-url", _text),
    "serverTLSBootstrap": ("rotate-server-certificates", _switch),
}
FLAG_OF_SETTING = {key: flag for key, (flag, _) in _SETTINGS.items()}
TABLES = {
    key
    for key, (_, read) in _SETTINGS.items()
    if read in (_one_pair_each, _pairs, _thresholds, _gates)
}
NUMBERS = [
    *(key for key, (_, read) in _SETTINGS.items() if read is _number),
    "containerLogMaxFiles", "eventBurst", "evictionMaxPodGracePeriod", "kubeAPIBurst", "kubeAPIQPS",
    "maxOpenFiles", "maxParallelImagePulls", "nodeLeaseDurationSeconds", "nodeStatusMaxImages",
    "oomScoreAdj", "podPidsLimit", "readOnlyPort", "registryBurst",
]  # fmt: skip
SWITCHES = [key for key, (_, read) in _SETTINGS.items() if read is _switch]
EVICTION_TABLES = (
    "evictionHard",
    "evictionSoft",
    "evictionSoftGracePeriod",
    "evictionMinimumReclaim",
)
TABLES_OF_TEXT = (*EVICTION_TABLES, "kubeReserved", "systemReserved")


def apply_flags(settings: dict[str, Any], arguments: Arguments) -> dict[str, Any]:
    found = {
        key: read(values)
        for key, (flag, read) in _SETTINGS.items()
        if (values := [value for name, value in arguments if name == flag])
    }
    if "featureGates" in found:
        found["featureGates"] = {**settings.get("featureGates", {}), **found["featureGates"]}
    return {**settings, **found}


def as_flags(settings: dict[str, Any]) -> dict[str, str]:
    """Return the flags for settings that are text, or the CPU manager's options."""
    flags = {}
    for key, value in settings.items():
        flag = f"--{FLAG_OF_SETTING[key]}"
        if isinstance(value, str):
            flags[flag] = value
        elif len(value) == 1:
            flags[flag] = "{}={}".format(*next(iter(value.items())))
        else:
            # The kubelet does not split this flag at commas, so it is repeated.
            flags.update({f"{flag}={name}": option for name, option in value.items()})
    return flags
