"""A machine's CPUs, NUMA nodes, devices and IRQs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from nodetune.model.cpuset import CpuSet
from nodetune.model.snapshot import digest

_VECTORS_PER_X86_CPU = 200


@dataclass(frozen=True)
class Core:
    cpus: CpuSet
    socket: int
    numa_node: int | None
    cache_group: CpuSet
    efficiency: bool


@dataclass(frozen=True)
class Device:
    pci: str
    kind: str  # "gpu", "nvme", "fast-nic" or "nic"
    numa_node: int | None
    cpus: CpuSet
    upstream: tuple[str, ...] = ()  # its host bridge and the bridges below that, where known


@dataclass(frozen=True)
class Irq:
    number: int
    name: str  # the whole description in /proc/interrupts
    numa_node: int | None

    @property
    def device(self) -> str:
        return self.name.rpartition(" ")[2] or "unnamed"


@dataclass(frozen=True)
class Machine:
    online: CpuSet
    cores: tuple[Core, ...]
    numa_nodes: dict[int, CpuSet]  # CPU-less ones too
    devices: tuple[Device, ...]
    irqs: tuple[Irq, ...]

    @property
    def gpus(self) -> list[Device]:
        return [device for device in self.devices if device.kind == "gpu"]

    @property
    def fingerprint(self) -> str:
        """A digest of the cores and GPUs. IRQs, NICs and disks can change without a new plan."""
        cores = [(str(core.cpus), core.numa_node) for core in self.cores]
        return digest(repr((cores, [str(gpu.cpus) for gpu in self.gpus])).encode())[:16]

    @property
    def is_arm(self) -> bool:
        return any(irq.name.startswith("GIC") for irq in self.irqs)

    def with_only(self, cpus: CpuSet) -> Machine:
        """Return the same hardware, with every other CPU offline."""
        cores = (replace(core, cpus=core.cpus & cpus) for core in self.cores)
        return Machine(
            self.online & cpus,
            tuple(core for core in cores if core.cpus),
            {node: local & cpus for node, local in self.numa_nodes.items()},
            tuple(replace(device, cpus=device.cpus & cpus) for device in self.devices),
            self.irqs,
        )

    def nics_near(self, gpu: Device) -> list[Device]:
        """Return the fast NICs on the GPU's NUMA node that share the most PCI bridges with it."""
        shared = {
            nic: len(set(nic.upstream) & set(gpu.upstream))
            for nic in self.devices
            if nic.kind == "fast-nic" and nic.numa_node == gpu.numa_node
        }
        most = max(shared.values(), default=0)
        is_known = most or gpu.numa_node is not None
        return [nic for nic, bridges in shared.items() if is_known and bridges == most]

    def whole_cores(self, cpus: CpuSet) -> CpuSet:
        return CpuSet.union(core.cpus for core in self.cores if core.cpus & cpus)

    def cpus_for_irqs(self, count: int) -> int:
        """Return how many CPUs that many IRQs need. Arm's GIC has no limit per CPU."""
        if self.is_arm:
            return min(count, 1)
        return math.ceil(count / _VECTORS_PER_X86_CPU)
