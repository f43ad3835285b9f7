"""The kubelet's settings and checkpoints, as found in a snapshot."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from nodetune.errors import NodetuneError
from nodetune.model.collect import KUBELET, KUBELET_DROP_INS, kubelet_root
from nodetune.model.cpuset import CpuSet
from nodetune.model.service import Service, parse_flags
from nodetune.model.snapshot import Snapshot

OUR_DROP_IN = "90-nodetune.conf"
FLAG_OF_SETTING = {
    "cpuManagerPolicy": "cpu-manager-policy",
    "cpuManagerPolicyOptions": "cpu-manager-policy-options",
    "reservedSystemCPUs": "reserved-cpus",
    "topologyManagerPolicy": "topology-manager-policy",
    "systemReservedCgroup": "system-reserved-cgroup",
    "kubeReservedCgroup": "kube-reserved-cgroup",
    "systemReserved": "system-reserved",
    "kubeReserved": "kube-reserved",
    "enforceNodeAllocatable": "enforce-node-allocatable",
    "staticPodPath": "pod-manifest-path",
    "maxPods": "max-pods",
}


@dataclass(frozen=True)
class Kubelet:
    service: Service
    flags: dict[str, str]
    snapshot: Snapshot

    @classmethod
    def read(cls, snapshot: Snapshot) -> Kubelet | None:
        service = Service.read(snapshot, KUBELET)
        if service is None:
            return None
        # A wrapper script can add flags that only the running process shows.
        running = parse_flags(snapshot.facts.get("kubelet_command", []))
        hidden = {} if re.match(r"\S*/kubelet(\s|$)", service.exec_start) else running
        return cls(service, {**parse_flags(service.command), **hidden}, snapshot)

    @property
    def version(self) -> tuple[int, int] | None:
        match = re.search(r"v(\d+)\.(\d+)", self.snapshot.facts.get("kubelet_version", ""))
        return (int(match[1]), int(match[2])) if match else None

    @property
    def drop_in_folder(self) -> str:
        return self.flags.get("config-dir", KUBELET_DROP_INS).rstrip("/")

    @property
    def checkpoint_path(self) -> str:
        return f"{kubelet_root(self.flags)}/cpu_manager_state"

    def drop_ins(self) -> dict[str, dict[str, Any]]:
        """Other people's drop-ins by name, in the order in which the kubelet reads them."""
        names = self.snapshot.children(self.drop_in_folder)
        return {
            name: self._document(f"{self.drop_in_folder}/{name}")
            for name in names
            if name != OUR_DROP_IN
        }

    def settings(self, ours: dict[str, Any]) -> dict[str, Any]:
        """What the kubelet would run with, if our drop-in held `ours`."""
        drop_ins = {**self.drop_ins(), OUR_DROP_IN: ours}
        merged = self._document(self.flags.get("config", ""))
        for name in sorted(drop_ins):
            for key, value in drop_ins[name].items():
                both_maps = isinstance(value, dict) and isinstance(merged.get(key), dict)
                merged[key] = {**merged[key], **value} if both_maps else value
        for key, flag in FLAG_OF_SETTING.items():
            if flag in self.flags:
                value = self.flags[flag]
                merged[key] = dict(re.findall(r"([^,=]+)=([^,]*)", value)) or value
        return merged

    def present_settings(self) -> dict[str, Any]:
        return self.settings(self._document(f"{self.drop_in_folder}/{OUR_DROP_IN}"))

    def checkpoint(self) -> dict[str, Any]:
        return self._json(self.checkpoint_path)

    def exclusive_cpus(self) -> dict[str, CpuSet]:
        """The CPUs that each pod holds for itself, by UID."""
        return {
            uid: CpuSet.union(CpuSet.parse(cpus) for cpus in containers.values())
            for uid, containers in (self.checkpoint().get("entries") or {}).items()
        }

    def checkpoint_fits(self, settings: dict[str, Any], online: CpuSet) -> bool:
        """Whether a kubelet with these settings would start on the checkpoint that is there."""
        if self.checkpoint_path not in self.snapshot.files:
            return True
        checkpoint, policy = self.checkpoint(), settings.get("cpuManagerPolicy") or "none"
        if checkpoint.get("policyName") != policy:
            return False
        shared = CpuSet.parse(checkpoint.get("defaultCpuSet", ""))
        held = CpuSet.union(self.exclusive_cpus().values())
        if policy == "none" or not (shared or held):
            return True
        reserved = CpuSet.parse(str(settings.get("reservedSystemCPUs") or ""))
        options = settings.get("cpuManagerPolicyOptions") or {}
        if str(options.get("strict-cpu-reservation")).lower() == "true":
            return shared | held == online - reserved
        return shared | held == online and reserved <= shared

    def gpu_pod_uids(self) -> set[str]:
        """Pods that a device plugin or a DRA driver has given a GPU; some may have ended."""
        root = kubelet_root(self.flags)
        devices = self._json(f"{root}/device-plugins/kubelet_internal_checkpoint").get("Data", {})
        uids = {
            entry["PodUID"]
            for entry in devices.get("PodDeviceEntries") or []
            if re.search(r"^nvidia\.com/|gpu", entry["ResourceName"])
        }
        claims = self._json(f"{root}/dra_manager_state").get("Data") or "{}"
        for claim in json.loads(claims).get("ClaimInfoStateList") or []:
            if any("gpu" in driver for driver in claim.get("DriverState") or {}):
                uids.update(claim.get("PodUIDs") or {})
        return uids

    def _document(self, path: str) -> dict[str, Any]:
        text = self.snapshot.files.get(path, "")
        try:
            # YAML forbids the tabs that JSON files are often indented with.
            document = self._json(path) or yaml.safe_load(text) or {}
        except yaml.YAMLError as error:
            raise NodetuneError(f"{path} is not valid YAML: {error}") from None
        if not isinstance(document, dict):
            raise NodetuneError(f"{path} is not a kubelet configuration")
        return document

    def _json(self, path: str) -> dict[str, Any]:
        try:
            document = json.loads(self.snapshot.files.get(path, ""))
        except ValueError:
            return {}
        return document if isinstance(document, dict) else {}


def reserved_millicpus(settings: dict[str, Any]) -> int:
    if listed := str(settings.get("reservedSystemCPUs", "") or ""):
        return 1000 * len(CpuSet.parse(listed))
    amounts = [
        (settings.get(key) or {}).get("cpu", 0) for key in ("kubeReserved", "systemReserved")
    ]
    return round(sum(1000 * quantity(amount) for amount in amounts))


def quantity(amount: object) -> float:
    """A Kubernetes quantity such as `250m` or `2Gi`, in CPUs or bytes."""
    match = re.fullmatch(r"([0-9.]+(?:e[0-9]+)?)(m|[kKMGT]i?)?", str(amount).strip())
    if not match:
        raise NodetuneError(f"{amount!r} in the kubelet's configuration is not a quantity")
    number, suffix = float(match[1]), match[2]
    if suffix is None or suffix == "m":
        return number / 1000 if suffix else number
    base = 1024.0 if suffix.endswith("i") else 1000.0
    return float(number * base ** ("KMGT".index(suffix[0].upper()) + 1))
