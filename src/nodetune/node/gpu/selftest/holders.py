"""Finds a node's GPUs, and those that a scheduler has given to a pod or a job."""

from __future__ import annotations

import os
from typing import NamedTuple

from nodetune.model.errors import NodetuneError
from nodetune.model.gpu_rule import pci_address
from nodetune.node.gpu.nvml_process import START_TIMEOUT_S, NvmlProcess
from nodetune.node.gpu.selftest.cuda import MISMATCH
from nodetune.node.gpu.selftest.results import BUSY, UNKNOWN, GpuMeasurements
from nodetune.node.linux import files, slurm
from nodetune.node.linux.tree import Folder
from nodetune.node.pods import work
from nodetune.node.pods.container import gpu_containers
from nodetune.node.pods.gpu_allocations import GpuAllocations


class NoDriver(NodetuneError):
    """NVIDIA's driver is not installed, or not loaded."""


class Holder(NamedTuple):
    verdict: str
    reason: str


class NodeGpus:
    def __init__(self, root: str) -> None:
        """Ask NVML for the GPUs. Raises NodetuneError where it gives no answer.

        NVML stays open until `close`, or each GPU would go to sleep and take seconds to wake.
        """
        self._root, self._tree = root, Folder(root or "/")
        self._nvml = nvml = NvmlProcess(root)
        nvml.wait_for_devices(START_TIMEOUT_S)
        if nvml.devices is None:
            self.close()
            raise _explained(nvml.problem or "the driver does not answer")
        self.gpus: list[GpuMeasurements] = []
        self._addresses: dict[str, str] = {}  # by each name that a pod may have for a GPU
        for device in nvml.devices:
            gpu = GpuMeasurements(*(device["about"][k] for k in ("uuid", "index", "pci", "name")))
            self.gpus.append(gpu)
            self._addresses.update(dict.fromkeys(device["aliases"], gpu.pci or gpu.uuid))

    def close(self) -> None:
        self._nvml.end()

    def holders(self) -> dict[str, Holder]:
        """Return why each GPU must be left alone now, by UUID. A free one is not listed."""
        node = work.Work.read(self._tree)
        pods = [each for each in node.workloads if each.kind == work.POD and each.holds_gpu]
        found = {}
        if pods:
            allocations, containers = GpuAllocations(self._tree), gpu_containers(self._tree)
            for pod in pods:
                given = (names for container, names in containers if container.pod_uid == pod.id)
                found.update(self._held_by(pod, allocations.gpus_of(pod.id).union(*given)))
        if holder := self._holder_of_any(node):
            return {gpu.uuid: found.get(gpu.uuid, holder) for gpu in self.gpus}
        return found

    def _held_by(self, pod: work.Workload, names: set[str]) -> dict[str, Holder]:
        held = {pci_address(name, self._addresses) for name in names}
        if None in held:
            holder = Holder(BUSY, f"the pod {pod.name} has a device that may be this GPU")
            return {gpu.uuid: holder for gpu in self.gpus}
        holder = Holder(BUSY, f"it is allocated to the pod {pod.name}")
        return {gpu.uuid: holder for gpu in self.gpus if (gpu.pci or gpu.uuid) in held}

    def _holder_of_any(self, node: work.Work) -> Holder | None:
        own_cgroups = files.read(f"{self._root}/proc/self/cgroup")
        for workload in node.workloads:
            # Slurm keeps a job's devices in a BPF program, which cannot be read back.
            if workload.kind == work.SLURM_JOB and not slurm.is_in_job(own_cgroups, workload.id):
                return Holder(BUSY, f"{workload} runs here, and may have been allocated it")
            if workload.kind == work.UNKNOWN and workload.id == "slurm":
                return Holder(UNKNOWN, f"a job may hold it: {workload.name}")
        if node.gpu_problem:
            return Holder(UNKNOWN, f"a pod may hold it: {node.gpu_problem}")
        if node.pods and os.geteuid():
            return Holder(UNKNOWN, "a pod may hold it, which only root can tell")
        return None


def _explained(problem: str) -> NodetuneError:
    if "mismatch" in problem:
        return NodetuneError(problem, hint=MISMATCH)
    if "Not Found" in problem or "Not Loaded" in problem:
        return NoDriver(f"there is no NVIDIA driver: {problem}")
    return NodetuneError(problem)
