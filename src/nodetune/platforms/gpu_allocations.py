"""Which GPUs each pod holds, from the kubelet's device and DRA checkpoints."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from nodetune.model import paths
from nodetune.model.service import Service
from nodetune.model.snapshot import Snapshot, to_text
from nodetune.model.tree import Tree
from nodetune.platforms import kubelet
from nodetune.platforms.kubelet.flavour import DEFAULT_KUBELET_ROOT, KUBELET

GPU_RESOURCE = re.compile(r"^nvidia\.com/|gpu")
# This folder is a constant of the device plugin API, so --root-dir does not move it.
DEVICE_CHECKPOINT = f"{DEFAULT_KUBELET_ROOT}/device-plugins/kubelet_internal_checkpoint"
_GPU_NODE = re.compile(r"/dev/(nvidia\d+|kfd)")
_NO_NUMA_NODE = "-1"
# Images set these values themselves.
_NOT_A_DEVICE = ("", "all", "none", "void")


class GpuRequest(NamedTuple):
    """The parts of a container's specification that can name a GPU."""

    container: str
    environment: Sequence[str]
    devices: Sequence[str]
    cdi_names: Sequence[str] = ()


class GpuAllocations:
    """The kubelet's record of who was given which GPU. Some of its pods may have ended."""

    def __init__(self, tree: Tree) -> None:
        self.problem: str | None = None  # why the checkpoints cannot tell
        self.damaged = False
        self.numa_nodes: dict[str, set[str]] = {}  # by GPU, where its device plugin says
        self._devices: dict[str, dict[str, set[str]]] = {}  # by pod, then by container
        self._claims: dict[str, set[str]] = {}  # by pod
        has_plugin = self._load(tree, DEVICE_CHECKPOINT, self._add_devices)
        has_dra_driver = False
        for root in kubelet_roots(tree):
            self._load(tree, f"{root}/dra_manager_state", self._add_claims)
            # The kubelet writes that checkpoint whether or not a driver is installed.
            has_dra_driver |= bool(tree.glob(f"{root}/plugins_registry/*gpu*"))
        if not (has_plugin or has_dra_driver or self._claims or self.problem):
            self.problem = "no device plugin or DRA driver for GPUs has registered with the kubelet"

    def gpus_of(self, uid: str, request: GpuRequest | None = None) -> set[str]:
        """Return the GPUs that a pod holds, as UUIDs, indexes and device nodes.

        With a `request`, it returns those of that one container.
        """
        by_container, claimed = self._devices.get(uid, {}), self._claims.get(uid, set())
        if request is None:
            return claimed.union(*by_container.values())
        if given := by_container.get(request.container):
            return given
        # Schedulers that share a GPU name it in the variable, and allocate it to another pod.
        named = _named_in_environment(request)
        # A claim belongs to the pod, and only some of its containers are given the devices.
        if claimed and any(map(_GPU_NODE.fullmatch, request.devices)):
            return named or _device_nodes(request) or claimed
        if self.problem:
            return named or _device_nodes(request) or _named_by_cdi(request)
        return named

    def _load(self, tree: Tree, path: str, add: Callable[[Any], None]) -> bool:
        content = tree.read(path)
        if content is None:
            return False
        try:
            add(json.loads(content)["Data"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            self.damaged = True
            self.problem = f"{path} is damaged, or in a format that nodetune does not know"
        return True

    def _add_devices(self, data: Any) -> None:
        for entry in data["PodDeviceEntries"] or []:
            if GPU_RESOURCE.search(entry["ResourceName"]):
                containers = self._devices.setdefault(entry["PodUID"], {})
                containers.setdefault(entry["ContainerName"], set()).update(
                    _gpu_name(name) for names in entry["DeviceIDs"].values() for name in names
                )
                for node, names in entry["DeviceIDs"].items():
                    for name in names if node != _NO_NUMA_NODE else ():
                        self.numa_nodes.setdefault(_gpu_name(name), set()).add(node)

    def _add_claims(self, data: Any) -> None:
        for claim in json.loads(data)["ClaimInfoStateList"] or []:
            for driver, state in (claim["DriverState"] or {}).items():
                if "gpu" not in driver:
                    continue
                # NVIDIA's driver names a GPU by its minor number. A claim that is still being
                # prepared has no devices yet.
                names = {
                    re.sub(r"^gpu-(\d+)(-.*)?$", r"/dev/nvidia\1", device["DeviceName"])
                    for device in state["Devices"] or []
                } or {driver}
                for uid in claim["PodUIDs"] or {}:
                    self._claims.setdefault(uid, set()).update(names)


def kubelet_command(tree: Tree) -> list[str]:
    """Return the running kubelet's command, with any flags that a wrapper script added."""
    for procs in tree.glob(f"/sys/fs/cgroup/*.slice/{KUBELET}/cgroup.procs"):
        for pid in to_text(tree.read(procs) or b"").split():
            command = to_text(tree.read(f"/proc/{pid}/cmdline") or b"").split("\0")[:-1]
            if command and command[0].rpartition("/")[2] == "kubelet":
                return command
    return []


def kubelet_roots(tree: Tree) -> set[str]:
    """Return every kubelet root that is configured anywhere. An unused one does no harm."""
    # The agent asks at each container's start, and a root moves only when its unit restarts.
    run = tuple(tree.link(paths.invocation_link(unit)) for unit in kubelet.UNITS)
    read = _configured_roots if any(run) else _configured_roots.__wrapped__
    return {DEFAULT_KUBELET_ROOT, *read(tree, run), *_roots_in(" ".join(kubelet_command(tree)))}


@lru_cache(maxsize=1)
def _configured_roots(tree: Tree, run: object) -> set[str]:
    snapshot = Snapshot()
    kubelet.collect(snapshot, tree)
    services = filter(None, (Service.read(snapshot, unit) for unit in kubelet.UNITS))
    return _roots_in(*(" ".join(s.command) for s in services), *snapshot.files.values())


def _roots_in(*texts: str) -> set[str]:
    named = re.findall(r"""root[-_]dir[= ]["']?(/[^\s"',\]*]+)""", "\n".join(texts))
    return {root.rstrip("/") for root in named}


def _gpu_name(name: str) -> str:
    """Return the GPU in `UUID::replica` (shared), `index:part` (MIG) or `kind=name` (CDI)."""
    return re.sub(r"^.*=|:.*$", "", name) or name


def _visible_devices(request: GpuRequest) -> list[str]:
    pairs = (entry.partition("=") for entry in request.environment)
    return [value for name, _, value in pairs if name == "NVIDIA_VISIBLE_DEVICES"]


def _named_in_environment(request: GpuRequest) -> set[str]:
    value = (_visible_devices(request) or [""])[-1]
    return {name for name in map(_gpu_name, value.split(",")) if name.lower() not in _NOT_A_DEVICE}


def _device_nodes(request: GpuRequest) -> set[str]:
    # A privileged container gets every device of the host, the kernel's log among them. With
    # just-in-time CDI, so does one whose image says `all`.
    if "/dev/kmsg" in request.devices or "all" in _visible_devices(request):
        return set()
    return {node for node in request.devices if _GPU_NODE.fullmatch(node)}


def _named_by_cdi(request: GpuRequest) -> set[str]:
    pattern = r"(nvidia|amd)\.com/(gpu|claim)=(?!all$)"
    return {_gpu_name(name) for name in request.cdi_names if re.search(pattern, name)}
