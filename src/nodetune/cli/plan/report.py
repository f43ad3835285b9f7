"""A plan as a drawing of the machine, and as JSON."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rich.console import Console
from rich.text import Text

from nodetune.cli.terminal import plain
from nodetune.model.cpuset import CpuSet
from nodetune.model.machine import Core, Device, Machine
from nodetune.model.plan import Plan
from nodetune.node.kubelet.config import reserved_millicpus
from nodetune.node.platform import Platform
from nodetune.planning import advice, kernel_args, slurm

_CORES_PER_ROW = 48
_ISOLATED, _HOUSEKEEPING = ("i", "green"), ("H", "bold yellow")  # a letter and its style
_AUTOSCALER_TAG = "k8s.io/cluster-autoscaler/node-template/resources/cpu"
_DEVICE_NAMES = {"gpu": "GPU", "fast-nic": "fast NIC", "nvme": "NVMe"}


@dataclass(frozen=True)
class PlanReport:
    machine: Machine
    plan: Plan
    allocatable_before: float
    allocatable_after: float
    warnings: list[str]

    @classmethod
    def of(cls, node: Platform, plan: Plan, problems: list[str]) -> "PlanReport":
        reserved = reserved_millicpus(node.kubelet.settings()) if node.kubelet else 0
        before = len(node.machine.online) - reserved / 1000
        machine = kernel_args.after_boot(node.machine, plan.profile)
        after = len(plan.isolated) or len(machine.online) - reserved / 1000
        warnings = advice.warnings(machine, plan) + _dropped_arguments(node, plan)
        return cls(machine, plan, before, after, warnings + plan.warnings + problems)

    @property
    def cpu_spec_list(self) -> str:
        """The housekeeping CPUs in Slurm's numbering; empty where the CPUs are not split."""
        kept = self.plan.housekeeping if self.plan.isolated else CpuSet()
        return str(slurm.abstract_cpus(self.machine, kept))

    def as_json(self) -> dict[str, Any]:
        isolated = self.plan.isolated
        return {
            "housekeeping": str(self.plan.housekeeping),
            "isolated": str(isolated),
            "kernel_args": self.plan.kernel_args,
            "warnings": self.warnings,
            "gpus": [
                {"pci": gpu.pci, "numa_node": gpu.numa_node, "cpus": str(gpu.cpus & isolated)}
                for gpu in self.machine.gpus
            ],
            "nics_near_gpus": {gpu.pci: self._nics(gpu) for gpu in self.machine.gpus},
            "reasons": list(self.plan.reasons),
            "cpu_spec_list": self.cpu_spec_list,
            "allocatable_cpus": {
                "before": self.allocatable_before,
                "after": self.allocatable_after,
            },
        }

    def show(self, out: Console, name: str) -> None:
        machine, plan = self.machine, self.plan
        size = f"{len(machine.online)} CPUs in {len(machine.cores)} cores, {len(machine.gpus)} GPUs"
        out.print(plain(f"{name}: {size}", "bold"))
        self._draw(out)
        out.print(Text.assemble(("  H", "bold yellow"), f" housekeeping  {plan.housekeeping}"))
        out.print(Text.assemble(("  i", "green"), f" isolated      {plan.isolated or 'none'}"))
        if plan.kernel_args:
            out.print(f"  Kernel arguments: {' '.join(plan.kernel_args)}")
        out.print("  Why:")
        for reason in plan.reasons:
            out.print(f"    - {reason}")
        before, after = self.allocatable_before, self.allocatable_after
        out.print(f"  Allocatable CPUs: {before:g} before, {after:g} after")
        if plan.isolated:
            reserved = len(plan.housekeeping)
            out.print(
                f"    Karpenter: make kubeReserved.cpu and systemReserved.cpu add up to {reserved}"
            )
            out.print(f"    Cluster Autoscaler: {_AUTOSCALER_TAG}={after:g}")
        if self.cpu_spec_list:
            out.print(f"    Slurm: CpuSpecList={self.cpu_spec_list}")
        for warning in self.warnings:
            out.print(plain(f"  Warning: {warning}", "yellow"))

    def _draw(self, out: Console) -> None:
        def place(core: Core) -> tuple[int, int]:
            return core.socket, -1 if core.numa_node is None else core.numa_node

        drawn = set()
        for (socket, node), group in groupby(sorted(self.machine.cores, key=place), place):
            cores = list(group)
            cpus = CpuSet.union(core.cpus for core in cores)
            out.print(
                f"  socket {socket}, NUMA node {'unknown' if node < 0 else node}: CPUs {cpus}"
            )
            for start in range(0, len(cores), _CORES_PER_ROW):
                row = Text("    ")
                for index, core in enumerate(cores[start : start + _CORES_PER_ROW], 1):
                    row.append(*(_ISOLATED if core.cpus <= self.plan.isolated else _HOUSEKEEPING))
                    row.append("" if index % 8 else " ")
                out.print(row)
            if node not in drawn:
                self._list_devices(out, node, "    ")
            drawn.add(node)
        self._list_devices(out, None, "  NUMA node unknown: ")

    def _list_devices(self, out: Console, node: int | None, indent: str) -> None:
        for kind, name in _DEVICE_NAMES.items():
            here = [d for d in self.machine.devices if (d.kind, d.numa_node) == (kind, node)]
            if kind == "gpu":
                for gpu in here:
                    out.print(plain(f"{indent}{name} {gpu.pci}{self._near(gpu)}", "cyan"))
            elif here:
                out.print(plain(f"{indent}{name} {' '.join(d.pci for d in here)}", "dim"))

    def _near(self, gpu: Device) -> str:
        near = [] if gpu.numa_node is None else [f"CPUs {gpu.cpus}"]
        near += [f"NIC {' '.join(nics)}"] if (nics := self._nics(gpu)) else []
        return f", near {' and '.join(near)}" if near else ""

    def _nics(self, gpu: Device) -> list[str]:
        return [nic.pci for nic in self.machine.nics_near(gpu)]


def _dropped_arguments(node: Platform, plan: Plan) -> list[str]:
    if not (node.readable_plan and plan.partitions):
        return []
    return [
        f"without {word} the node may boot with other CPUs than these; "
        "it then plans for itself, and needs a second `apply --reboot`"
        for word in kernel_args.dropped(node.readable_plan.profile, plan.profile, node.kernel_args)
    ]
