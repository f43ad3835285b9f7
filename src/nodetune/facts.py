"""pyinfra facts about a node's hardware, its plan and its state. Each is ready for JSON."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pyinfra.api import FactBase
from pyinfra.api.exceptions import FactProcessError
from pyinfra.context import host

from nodetune.fleet import bundle
from nodetune.fleet.host_config import HostConfig, require_root
from nodetune.fleet.plans import PlanReport
from nodetune.fleet.status import HostStatus
from nodetune.model.errors import NodetuneError
from nodetune.model.snapshot import Snapshot
from nodetune.node.apply.reads import reads_for
from nodetune.node.function import Call
from nodetune.node.platform import Platform
from nodetune.node.snapshots import live

__all__ = ["CpuPlan", "Status", "Topology"]


class _SnapshotFact(FactBase[dict[str, Any]]):
    abstract = True
    call: Call[Snapshot] = live.snapshot.bind(reads_for())

    def requires_command(self, *args: Any, **kwargs: Any) -> str:
        return bundle.NODE_PYTHON

    def process(self, output: Iterable[str]) -> dict[str, Any]:
        try:
            return self.describe(Platform(bundle.answer(self.call.function, "\n".join(output))))
        except NodetuneError as error:
            raise FactProcessError(str(error)) from None

    def describe(self, node: Platform) -> dict[str, Any]:
        raise NotImplementedError


class Topology(_SnapshotFact):
    """Returns the online CPUs, their cores and NUMA nodes, and the devices near them.

    .. code:: python

        {
            "online": "0-7",
            "cores": [{"cpus": "0,4", "socket": 0, "numa_node": 0}, ...],
            "numa_nodes": {"0": "0-1,4-5", "1": "2-3,6-7"},
            "gpus": [{"pci": "0000:17:00.0", "numa_node": 0, "cpus": "0-1,4-5"}],
        }
    """

    call = live.hardware.bind()

    def command(self) -> str:
        return bundle.command(self.call)

    def describe(self, node: Platform) -> dict[str, Any]:
        machine = node.machine
        return {
            "online": str(machine.online),
            "cores": [
                {"cpus": str(core.cpus), "socket": core.socket, "numa_node": core.numa_node}
                for core in machine.cores
            ],
            "numa_nodes": {str(number): str(cpus) for number, cpus in machine.numa_nodes.items()},
            "gpus": [
                {"pci": gpu.pci, "numa_node": gpu.numa_node, "cpus": str(gpu.cpus)}
                for gpu in machine.gpus
            ],
        }


class CpuPlan(_SnapshotFact):
    """Returns the host's plan with the keys of `nodetune plan --json`, and whether it is stored.

    The profile is the argument, or else the inventory's, or else the one that the host holds, or
    else the defaults.

    .. code:: python

        {"housekeeping": "0,4", "isolated": "1-3,5-7", "kernel_args": [...], "stored": True, ...}
    """

    def command(self, profile: str | Path | None = None) -> str:
        self._profile = None if profile is None else Path(profile)
        return bundle.command(self.call)

    def describe(self, node: Platform) -> dict[str, Any]:
        plan = HostConfig.of(host, self._profile).plan(node)
        return {**PlanReport.of(node, plan).as_json(), "stored": plan == node.readable_plan}


class Status(_SnapshotFact):
    """Returns the host's state against its own plan, its pods' UIDs and its work. It needs root.

    .. code:: python

        {
            "state": "pending",
            "profile": "training",
            "changes": [],
            "pending": ["reboot to load the kernel arguments"],
            "reboot_required": True,
            "running_pods": [],
            "running_gpu_pods": [],
            "work": ["the Slurm job 4711"],
        }
    """

    def command(self) -> str:
        return bundle.command(self.call)

    def describe(self, node: Platform) -> dict[str, Any]:
        require_root(node)
        found = HostStatus.of(node, None)
        shown = found.as_json()
        return {
            "state": shown["state"],
            "profile": shown["profile"],
            "changes": shown["changes"],
            "pending": shown["pending"],
            "error": shown["error"],
            "reboot_required": found.outcome.needs_reboot,
            "running_pods": node.work.pods,
            "running_gpu_pods": node.work.with_gpu,
            "work": [str(workload) for workload in node.work.workloads],
        }
