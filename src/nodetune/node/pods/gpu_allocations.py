"""Which GPUs each pod holds, from the kubelet's device and DRA checkpoints."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from nodetune.model import gpu_rule, paths
from nodetune.model.snapshot import Snapshot, to_text
from nodetune.node.kubelet import flavours
from nodetune.node.kubelet.flavour import DEFAULT_KUBELET_ROOT, KUBELET
from nodetune.node.linux.service import Service
from nodetune.node.linux.tree import Tree

# This folder is a constant of the device plugin API, so --root-dir does not move it.
DEVICE_CHECKPOINT = f"{DEFAULT_KUBELET_ROOT}/device-plugins/kubelet_internal_checkpoint"
PCI_DEVICES = "/sys/bus/pci/devices"
_GPU_NODE = re.compile(r"/dev/(nvidia\d+|kfd)")
_NO_NUMA_NODE = "-1"
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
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
        self.problem: str | None = None  # which checkpoint is damaged
        self.numa_nodes: dict[str, set[str]] = {}  # by GPU, where its device plugin says
        self._tree = tree
        self._devices: dict[str, dict[str, set[str]]] = {}  # by pod, then by container
        self._claims: dict[str, set[str]] = {}  # by pod
        self._has_allocator = self._load(DEVICE_CHECKPOINT, self._add_devices)
        for root in kubelet_roots(tree):
            self._load(f"{root}/dra_manager_state", partial(self._add_claims, root))
            # The kubelet writes that checkpoint whether or not a driver is installed.
            drivers = tree.names(f"{root}/plugins_registry")
            self._has_allocator |= bool(self._claims) or any(map(gpu_rule.is_gpu_driver, drivers))

    def gpus_of(self, uid: str, request: GpuRequest | None = None) -> set[str]:
        """Return the GPUs that a pod holds, each by its `gpu_rule.gpu_name`.

        With a `request`, it returns those of that one container.
        """
        by_container, claimed = self._devices.get(uid, {}), self._claims.get(uid, set())
        if request is None:
            return claimed.union(*by_container.values())
        # Schedulers that share a GPU name it in the variable, whatever the kubelet has allocated.
        named = _named_in_environment(request)
        if given := by_container.get(request.container):
            return named if named and all(map(gpu_rule.is_token, given)) else given
        # A claim belongs to the pod, and only some of its containers are given the devices.
        if claimed and any(map(_GPU_NODE.fullmatch, request.devices)):
            return named or _device_nodes(request) or claimed
        if self.problem or not self._has_allocator:
            return named or _device_nodes(request) or _named_by_cdi(request)
        return named

    def gpus_of_pod(self, uid: str, requests: Iterable[GpuRequest]) -> list[str]:
        """Return the GPUs that a pod was allocated, and those that its containers name."""
        names = self.gpus_of(uid)
        for request in requests:
            names |= self.gpus_of(uid, request)
        return sorted(names)

    def _load(self, path: str, add: Callable[[Any], None]) -> bool:
        content = self._tree.read(path)
        if content is None:
            return False
        try:
            add(json.loads(content)["Data"])
        except _MALFORMED:
            self.problem = f"{path} is damaged, or in a format that nodetune does not know"
        return True

    def _add_devices(self, data: Any) -> None:
        for entry in data["PodDeviceEntries"] or []:
            by_node = entry["DeviceIDs"]
            ids = [device_id for of_node in by_node.values() for device_id in of_node]
            if not (gpu_rule.holds_gpu(entry["ResourceName"]) or any(map(self._is_gpu, ids[:1]))):
                continue
            containers = self._devices.setdefault(entry["PodUID"], {})
            containers.setdefault(entry["ContainerName"], set()).update(map(gpu_rule.gpu_name, ids))
            for node in by_node.keys() - {_NO_NUMA_NODE}:
                for name in map(gpu_rule.gpu_name, by_node[node]):
                    self.numa_nodes.setdefault(name, set()).add(node)

    def _is_gpu(self, device_id: str) -> bool:
        """A site may offer its GPUs under any name, and then only the id tells."""
        if address := gpu_rule.pci_address(device_id, {}):
            return gpu_rule.is_gpu(*pci_kind(self._tree, f"{PCI_DEVICES}/{address}"))
        return gpu_rule.is_gpu_id(device_id)

    def _add_claims(self, root: str, data: Any) -> None:
        for claim in json.loads(data)["ClaimInfoStateList"] or []:
            for driver, state in (claim["DriverState"] or {}).items():
                if not gpu_rule.is_gpu_driver(driver):
                    continue
                devices = self._held_by(claim["ClaimUID"], f"{root}/plugins/{driver}")
                if devices is None:
                    # A claim that is still being prepared has no devices yet.
                    devices = [each["DeviceName"] for each in state["Devices"] or []] or [driver]
                for uid in claim["PodUIDs"] or {}:
                    self._claims.setdefault(uid, set()).update(map(gpu_rule.gpu_name, devices))

    def _held_by(self, claim: str, folder: str) -> list[str] | None:
        """Return the devices that a claim holds, if its driver's folder has its allocation.

        The kubelet keeps no record of admin access. NVIDIA's driver keeps the claim's status.
        """
        try:
            stored = json.loads(self._tree.read(f"{folder}/checkpoint.json") or b"")
            status = (stored.get("v2") or stored["v1"])["preparedClaims"][claim]["status"]
            return [device for _, device in gpu_rule.allocated_gpus(status)]
        except _MALFORMED:
            return None


def pci_kind(tree: Tree, folder: str) -> tuple[str, str]:
    """Return the class and the vendor of the PCI device in a folder of sysfs."""
    kind, vendor = (to_text(tree.read(f"{folder}/{name}") or b"") for name in ("class", "vendor"))
    return kind.strip(), vendor.strip()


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
    run = tuple(tree.link(paths.invocation_link(unit)) for unit in flavours.UNITS)
    read = _configured_roots if any(run) else _configured_roots.__wrapped__
    return {DEFAULT_KUBELET_ROOT, *read(tree, run), *_roots_in(" ".join(kubelet_command(tree)))}


@lru_cache(maxsize=1)
def _configured_roots(tree: Tree, run: object) -> set[str]:
    snapshot = Snapshot()
    flavours.collect(snapshot, tree)
    services = filter(None, (Service.read(snapshot, unit) for unit in flavours.UNITS))
    return _roots_in(*(" ".join(s.command) for s in services), *snapshot.files.values())


def _roots_in(*texts: str) -> set[str]:
    named = re.findall(r"""root[-_]dir[= ]["']?(/[^\s"',\]*]+)""", "\n".join(texts))
    return {root.rstrip("/") for root in named}


def _visible_devices(request: GpuRequest) -> list[str]:
    pairs = (entry.partition("=") for entry in request.environment)
    return [value for name, _, value in pairs if name == "NVIDIA_VISIBLE_DEVICES"]


def _named_in_environment(request: GpuRequest) -> set[str]:
    value = (_visible_devices(request) or [""])[-1]
    names = map(gpu_rule.gpu_name, value.split(","))
    return {name for name in names if name.lower() not in _NOT_A_DEVICE}


def _device_nodes(request: GpuRequest) -> set[str]:
    # A privileged container gets every device of the host, the kernel's log among them. With
    # just-in-time CDI, so does one whose image says `all`.
    if "/dev/kmsg" in request.devices or "all" in _visible_devices(request):
        return set()
    return {node for node in request.devices if _GPU_NODE.fullmatch(node)}


def _named_by_cdi(request: GpuRequest) -> set[str]:
    found = set()
    for kind, _, device in (name.partition("=") for name in request.cdi_names):
        # A device plugin's kind is named like its resource, and a DRA driver's like the driver.
        if device != "all" and gpu_rule.is_gpu_driver(kind):
            found.add(gpu_rule.gpu_name(device))
    return found
