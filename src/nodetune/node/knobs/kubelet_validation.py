"""Finds the settings on which the kubelet would exit as it starts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from nodetune.model.machine import Machine
from nodetune.node.kubelet.config import Kubelet, quantity
from nodetune.node.kubelet.documents import read_yaml
from nodetune.node.kubelet.flags import EVICTION_TABLES, NUMBERS, SWITCHES, is_true

# The kubelet refuses each of these beside reservedSystemCPUs.
RESERVED_CGROUPS = {
    "kubeReservedCgroup": "kube-reserved",
    "systemReservedCgroup": "system-reserved",
}
_CPU_OPTIONS, _TOPOLOGY_OPTIONS = "cpuManagerPolicyOptions", "topologyManagerPolicyOptions"
_GATE_PREFIX = {_CPU_OPTIONS: "CPUManager", _TOPOLOGY_OPTIONS: "TopologyManager"}
_NEWEST_KNOWN, _NOT_YET = 34, 999
# The releases 1.N in which each option became alpha, beta and stable.
_STAGES = {
    (_CPU_OPTIONS, "full-pcpus-only"): (22, 23, 33),
    (_CPU_OPTIONS, "distribute-cpus-across-numa"): (23, 33, _NOT_YET),
    (_CPU_OPTIONS, "align-by-socket"): (25, _NOT_YET, _NOT_YET),
    (_CPU_OPTIONS, "distribute-cpus-across-cores"): (31, _NOT_YET, _NOT_YET),
    (_CPU_OPTIONS, "strict-cpu-reservation"): (32, 33, 35),
    (_CPU_OPTIONS, "prefer-align-cpus-by-uncorecache"): (32, 34, 36),
    (_TOPOLOGY_OPTIONS, "prefer-closest-numa-nodes"): (26, 28, 32),
    (_TOPOLOGY_OPTIONS, "max-allowable-numa-nodes"): (31, 31, 35),
}
_EXCLUSIVE = (
    ("full-pcpus-only", "distribute-cpus-across-cores"),
    ("distribute-cpus-across-numa", "distribute-cpus-across-cores"),
    ("prefer-align-cpus-by-uncorecache", "distribute-cpus-across-cores"),
    ("prefer-align-cpus-by-uncorecache", "distribute-cpus-across-numa"),
)
_FALSE = ("0", "f", "F", "false", "False", "FALSE")
_MAX_NUMA_NODES = 8
_EVICTION_SIGNAL = (
    r"(memory|allocatableMemory|pid)\.available|(node|image|container)fs\.(available|inodesFree)"
)
_HEADER = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}


def failures(before: Kubelet, after: Kubelet, machine: Machine | None) -> list[str]:
    """Return why the kubelet would exit with our changes. An image has no `machine`."""
    # A fault that is apart from the CPU manager is ours only if our changes bring it out.
    known = set(_other_settings(before))
    return [
        *_cpu_manager(after, machine),
        *_topology_manager(after, machine),
        *(failure for failure in _other_settings(after) if failure not in known),
    ]


def _cpu_manager(kubelet: Kubelet, machine: Machine | None) -> Iterator[str]:
    settings = kubelet.settings()
    enforced = [
        str(n).removesuffix("-compressible") for n in settings.get("enforceNodeAllocatable") or []
    ]
    for key, name in RESERVED_CGROUPS.items():
        if name in enforced:
            yield (
                f"the kubelet cannot reserve CPUs while it enforces {key}; take {name} out of "
                f"enforceNodeAllocatable in {kubelet.source('enforceNodeAllocatable')}"
            )
    yield from _options(kubelet, _CPU_OPTIONS)
    for pair in _EXCLUSIVE:
        if all(map(kubelet.has_option, pair)):
            first, second = (_option(kubelet, _CPU_OPTIONS, name) for name in pair)
            yield f"the kubelet refuses {first} beside {second}; drop one"
    if kubelet.has_option("align-by-socket"):
        option = _option(kubelet, _CPU_OPTIONS, "align-by-socket")
        if settings.get("topologyManagerPolicy") == "single-numa-node":
            policy = _setting(kubelet, "topologyManagerPolicy")
            yield f"the kubelet refuses {option} beside {policy}; drop one"
        if machine and len({core.socket for core in machine.cores}) > len(machine.numa_nodes):
            yield f"the kubelet refuses {option} with more sockets than NUMA nodes; drop it"


def _topology_manager(kubelet: Kubelet, machine: Machine | None) -> Iterator[str]:
    settings = kubelet.settings()
    # Without a policy, the kubelet does not look at its options.
    if (settings.get("topologyManagerPolicy") or "none") == "none":
        return
    yield from _options(kubelet, _TOPOLOGY_OPTIONS)
    most = settings.get(_TOPOLOGY_OPTIONS, {}).get("max-allowable-numa-nodes", _MAX_NUMA_NODES)
    if machine and str(most).isdecimal() and len(machine.numa_nodes) > int(most):
        yield (
            f"the kubelet refuses {_setting(kubelet, 'topologyManagerPolicy')} with "
            f"{len(machine.numa_nodes)} NUMA nodes; drop it, or raise max-allowable-numa-nodes "
            f"in {_TOPOLOGY_OPTIONS}"
        )


def _options(kubelet: Kubelet, key: str) -> Iterator[str]:
    for name, value in kubelet.settings().get(key, {}).items():
        if reason := _unavailable(kubelet, key, name) or _bad_value(name, value):
            yield f"{reason} ({key} in {kubelet.source(key, name)})"


def _unavailable(kubelet: Kubelet, key: str, name: str) -> str | None:
    if kubelet.version is None:
        return None
    minor, prefix = kubelet.version[1], _GATE_PREFIX[key]
    lacks = f"kubelet 1.{minor} has no policy option {name}"
    if (key, name) not in _STAGES:
        return lacks if minor <= _NEWEST_KNOWN else None
    alpha, beta, stable = _STAGES[key, name]
    if minor < alpha:
        return f"{lacks}; upgrade to 1.{beta if beta < _NOT_YET else alpha}"
    gates = kubelet.settings().get("featureGates", {})
    if minor < beta:
        gate = f"{prefix}PolicyAlphaOptions"
        upgrade = f"upgrade to 1.{beta}, or " if beta < _NOT_YET else ""
        is_on = gates.get(gate, gates.get("AllAlpha"))
        return None if is_on else f"{lacks}; {upgrade}turn on the feature gate {gate}"
    for gate in (f"{prefix}PolicyOptions", f"{prefix}PolicyBetaOptions"):
        off = gate if gate in gates else "AllBeta"
        if minor < stable and gates.get(off) is False:
            return f"{lacks} while {off} is off in {kubelet.source('featureGates', off)}"
    return None


def _bad_value(name: str, value: object) -> str | None:
    if name == "max-allowable-numa-nodes":
        fits = isinstance(value, str) and value.isdecimal() and int(value) >= _MAX_NUMA_NODES
        return None if fits else f'the policy option {name} must be text such as "16", from 8 up'
    fits = isinstance(value, str) and (is_true(value) or value in _FALSE)
    known = any(name == option for _, option in _STAGES)
    return None if fits or not known else f'the policy option {name} must be "true" or "false"'


def _other_settings(kubelet: Kubelet) -> Iterator[str]:
    settings = kubelet.settings()
    for path in kubelet.drop_ins:
        table = read_yaml(kubelet.snapshot, path)
        if any(table.get(key) != value for key, value in _HEADER.items()):
            yield f"the kubelet refuses {path}, which lacks its apiVersion or kind"
    if settings.get("topologyManagerScope", "") not in ("", "container", "pod"):
        yield f"the kubelet refuses {_setting(kubelet, 'topologyManagerScope')}"
    low, high = "imageGCLowThresholdPercent", "imageGCHighThresholdPercent"
    limits = settings.get(low, 80), settings.get(high, 85)
    if all(isinstance(limit, int) for limit in limits) and limits[0] >= limits[1]:
        yield f"the kubelet needs {_setting(kubelet, low, 80)} below {_setting(kubelet, high, 85)}"
    if settings.get("serializeImagePulls") and settings.get("maxParallelImagePulls", 1) != 1:
        pulls = (_setting(kubelet, key) for key in ("maxParallelImagePulls", "serializeImagePulls"))
        yield "the kubelet refuses {} beside {}".format(*pulls)
    if settings.get("memoryManagerPolicy") == "Static":
        yield from _reserved_memory(kubelet, settings)
    for keys, kind, due in ((NUMBERS, int, "a whole number"), (SWITCHES, bool, "true or false")):
        for key in keys:
            if key in settings and type(settings[key]) is not kind:
                yield f"the kubelet refuses {_setting(kubelet, key)}; it takes {due}"
    yield from _eviction(kubelet, settings)


def _eviction(kubelet: Kubelet, settings: dict[str, Any]) -> Iterator[str]:
    tables = {key: settings[key] for key in EVICTION_TABLES if isinstance(settings.get(key), dict)}
    for key, table in tables.items():
        for signal in table:
            if not re.fullmatch(_EVICTION_SIGNAL, str(signal)):
                source = kubelet.source(key)
                yield f"the kubelet has no eviction signal {signal} ({key} in {source})"
    if kubelet.awaits_config or kubelet.flag_of("evictionSoftGracePeriod"):
        return
    periods = tables.get("evictionSoftGracePeriod", {})
    for signal, threshold in tables.get("evictionSoft", {}).items():
        # These two thresholds turn a signal off.
        if threshold not in ("0%", "100%") and signal not in periods:
            yield (
                f"the kubelet needs an evictionSoftGracePeriod for {signal} "
                f"(evictionSoft in {kubelet.source('evictionSoft')})"
            )


def _reserved_memory(kubelet: Kubelet, settings: dict[str, Any]) -> Iterator[str]:
    policy, listed = _setting(kubelet, "memoryManagerPolicy"), settings.get("reservedMemory")
    try:
        total = sum(quantity(entry["limits"].get("memory", 0)) for entry in listed or [])
    except (TypeError, KeyError, AttributeError):
        total = 0
    if not total:
        yield f"the kubelet refuses {policy} without a reservedMemory of numaNode and limits"
        return
    threshold = kubelet.memory_eviction_threshold()
    if threshold is None or threshold.endswith("%"):
        return
    keys = ("kubeReserved", "systemReserved")
    due = quantity(threshold) + sum(quantity(settings.get(k, {}).get("memory", 0)) for k in keys)
    if round(total) != round(due):
        yield (
            f"reservedMemory in {kubelet.source('reservedMemory')} adds up to {total / 2**20:g}Mi, "
            f"and the kubelet needs {due / 2**20:g}Mi, the sum of kubeReserved, systemReserved "
            "and evictionHard"
        )


def _setting(kubelet: Kubelet, key: str, default: object = None) -> str:
    return f"{key}: {kubelet.settings().get(key, default)} (in {kubelet.source(key)})"


def _option(kubelet: Kubelet, key: str, name: str) -> str:
    return f"{name} ({key} in {kubelet.source(key, name)})"
