"""Finds where a plan contradicts what the user has asked of the node's provisioner."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from nodetune.model import paths
from nodetune.model.changes import Change, Forget, Remove, Write, flatten
from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import NodetuneError
from nodetune.model.ledger import Entry
from nodetune.model.snapshot import text_digest
from nodetune.node.knobs import kubelet
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.kubelet import node_configs
from nodetune.node.kubelet.documents import read_json, read_yaml
from nodetune.node.platform import Platform
from nodetune.node.runtime.containerd_config import NRI
from nodetune.node.tiers import nri_knob

# They do nothing unless they are enforced, which the kubelet's preflight sees.
_CLEARED = ("kubeReservedCgroup", "systemReservedCgroup")


def problems(node: Platform, desired: DesiredState) -> list[str]:
    """Return the problems of the files as they are, and as the next boot will write them."""
    found = kubelet_contradictions(node, desired) + runtime_contradictions(node, desired)
    configs = node_configs.read(node.snapshot) if node.kubelet and desired.partition else []
    if not configs:
        return found
    # Each problem is laid to the NodeConfig from which on it stays.
    known = kubelet.KNOB.problems(node, desired) + found
    origins: dict[str, str] = {}
    for count, (path, _) in enumerate(configs, 1):
        specs = [spec for _, spec in configs[:count]]
        booted = Platform(node_configs.provisioned(node.snapshot, specs))
        booted = without_entries(booted, overwritten_args_files(booted))
        foreseen = kubelet.KNOB.problems(booted, desired) + kubelet_contradictions(booted, desired)
        origins = {problem: origins.get(problem, path) for problem in foreseen}
    return found + [f"with {path}, {what}" for what, path in origins.items() if what not in known]


def kubelet_contradictions(node: Platform, desired: DesiredState) -> list[str]:
    """Name each kubelet key of the user's NodeConfigs that ours would overrule."""
    files, plan = node.snapshot.matching(node_configs.USER_DROP_INS), desired.partition
    if not (files and plan):
        return []
    theirs, ours = (_settings(node, state) for state in (DesiredState(None), desired))
    # An image for any shape is judged with a made-up partition.
    if asked := plan.profile.cpus.housekeeping:
        ours["reservedSystemCPUs"] = asked
    return [
        f"{path} sets {key}, from a NodeConfig, and the plan would overrule it; remove it there"
        for path in files
        for key, value in read_yaml(node.snapshot, path).items()
        if key not in _CLEARED
        and ours.get(key) != theirs.get(key)
        and not _holds(key, value, ours.get(key))
    ]


def runtime_contradictions(node: Platform, desired: DesiredState) -> list[str]:
    """Name each containerd key of the user's NodeConfigs that keeps NRI off."""
    if not desired.tiers:
        return []
    cached = read_json(node.snapshot, node_configs.CACHE).get("spec") or {}
    closing: dict[str, str | None] = {}
    for path, spec in [(node_configs.CACHE, cached), *node_configs.read(node.snapshot)]:
        try:
            config = tomlkit.parse(node_configs.section(spec, "containerd", "config") or "")
        except TOMLKitError:
            raise NodetuneError(f"containerd.config in {path} is not valid TOML") from None
        for key, value in config.get("plugins", {}).get(NRI, {}).items():
            if key in ("disable", "disable_connections"):
                closing[key] = path if value else None
        if "disabled_plugins" in config:
            closing["disabled_plugins"] = path if NRI in config["disabled_plugins"] else None
    return [
        f"the NodeConfig in {path} turns NRI off with {key}; "
        "remove that, or set tiers.enabled = false"
        for key, path in closing.items()
        if path
    ]


def overwritten_args_files(node: Platform) -> list[str]:
    """Return the environment files in which the flags that we recorded are now someone else's."""
    flags = node.kubelet.flags if node.kubelet else {}
    folder = flags.get("config-dir", "").rstrip("/")
    # nodeadm names the same folder as we do, once the user has a drop-in there.
    own_folder = any(path.startswith(f"{folder}/") for path in node.ledger.entries if folder)
    shared = node.snapshot.matching(node_configs.USER_DROP_INS)
    ours = {"--config-dir": own_folder and not shared, "--reserved-cpus": "reserved-cpus" in flags}
    edited = _edited_by_others(node, kubelet.KNOB)
    return [path for path, entry in edited.items() if not any(map(ours.get, entry.keys))]


def overwritten_runtime_files(node: Platform) -> list[str]:
    """Return the runtime's files that have been written anew, without our keys."""
    closed: set[str] = set()
    with contextlib.suppress(NodetuneError):  # a file that cannot be read may still hold them
        configs = node.runtime.nri_configs if node.runtime else []
        closed = {obstacle.path for config in configs for obstacle in config.obstacles}
    return [path for path in _edited_by_others(node, nri_knob.KNOB) if path in closed]


def without_entries(node: Platform, forgotten: list[str]) -> Platform:
    """Return the node with no record of our keys in these files."""
    if not forgotten:
        return node
    ledger = replace(
        node.ledger, entries={**node.ledger.entries}, replaced={**node.ledger.replaced}
    )
    for path in forgotten:
        ledger.forget(path)
    return node.after([Write(paths.LEDGER, ledger.dump(), None, None)])


def file_changes(changes: list[Change]) -> list[Write | Remove | Forget]:
    return [change for change in flatten(changes) if isinstance(change, (Write, Remove, Forget))]


def _edited_by_others(node: Platform, knob: Knob) -> dict[str, Entry]:
    return {
        path: entry
        for path, entry in node.ledger.entries.items()
        if entry.knob == knob.name
        and entry.keys
        and entry.written != text_digest(node.snapshot.files.get(path))
    }


def _settings(node: Platform, desired: DesiredState) -> dict[str, Any]:
    after = node.after(flatten(kubelet.KNOB.changes(node, desired))).kubelet
    return dict(after.settings()) if after else {}


def _holds(key: str, wanted: Any, present: Any) -> bool:
    if isinstance(wanted, dict) and isinstance(present, dict):
        return all(_holds(name, value, present.get(name)) for name, value in wanted.items())
    if key == "reservedSystemCPUs" and wanted:
        return CpuSet.parse(str(wanted)) == CpuSet.parse(str(present or ""))
    return wanted in (None, "", present)
