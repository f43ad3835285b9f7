"""One sample of each GPU a second, in a bounded history."""

from __future__ import annotations

import time
from collections import Counter, deque
from dataclasses import replace
from typing import Any

from nodetune.model import documents
from nodetune.model.gpu import Gpu, GpuPod, Sample, SamplerReport
from nodetune.model.gpu_rule import pci_address
from nodetune.model.pod import uid_above, uid_of_cgroup
from nodetune.model.profile import Tiers
from nodetune.node.gpu.cpu_use import CpuSampler, PodThreads, ProcessTrees
from nodetune.node.gpu.nvml_process import NvmlProcess
from nodetune.node.linux import files, processes
from nodetune.node.linux.tree import Folder
from nodetune.node.pods import listing
from nodetune.node.pods.cgroups import ROOT, Cgroups
from nodetune.node.pods.container import ContainerWatch, gpu_containers

HISTORY = 900
NO_GPU_PODS = "no pod holds a GPU, so NVML is left closed"
WAITING = "waiting for the driver"
PERIOD_S, RETRY_S, POD_SCAN_S = 1.0, 10.0, 3.0


class Sampler:
    def __init__(self, rules: Tiers | None, root: str = "", *, without_pods: bool = False) -> None:
        """`without_pods` also samples GPUs that no pod holds, and the processes on them.

        Use it only for short runs, since an open NVML blocks driver upgrades.
        """
        self._rules, self._root, self._without_pods = rules, root, without_pods
        self._tree = Folder(root or "/")
        self._cgroups, self._finder = Cgroups(root + ROOT), listing.PodFinder(root)
        self._nvml: NvmlProcess | None = None
        self._ending: NvmlProcess | None = None
        self._retry_at = self._scan_at = 0.0
        self._containers = ContainerWatch(self._tree)
        self._names: dict[GpuPod, set[str]] = {}
        self._cpu_samplers: dict[str, CpuSampler] = {}  # by pod
        self._tree_samplers: dict[str, tuple[list[int], CpuSampler]] = {}  # by GPU, with its pids
        self._devices: list[dict[str, Any]] = []
        self._history: dict[str, deque[Sample]] = {}
        # Replaced whole, since the server's thread reads it.
        self._gpus: list[tuple[Gpu, deque[Sample]]] = []
        self.problem: str | None = NO_GPU_PODS

    def tick(self) -> None:
        """Take one sample, and sleep for the rest of the period."""
        due = time.monotonic() + PERIOD_S
        self._follow_pods()
        if self._names or self._without_pods:
            self._sample(self._read())
        else:
            self.close()
            self.problem, self._devices, self._history, self._gpus = NO_GPU_PODS, [], {}, []
            due = max(due, self._scan_at)
        time.sleep(max(0, due - time.monotonic()))

    def close(self) -> None:
        ending = self._nvml or self._ending
        self._nvml, self._ending = None, None if ending is None or ending.end() else ending

    def gpus(self, seconds: float) -> list[Gpu]:
        since = time.time() - seconds
        return [
            replace(gpu, samples=[sample for sample in history.copy() if sample.time_s >= since])
            for gpu, history in self._gpus
        ]

    def report(self, seconds: float) -> SamplerReport:
        return {
            "version": documents.VERSION,
            "now_s": time.time(),
            "problem": self.problem,
            "columns": Sample._fields,
            "gpus": [gpu.as_json() for gpu in self.gpus(seconds)],
        }

    def _follow_pods(self) -> None:
        if time.monotonic() < self._scan_at:
            return
        self._scan_at = time.monotonic() + POD_SCAN_S
        if not self._containers.has_changed():
            return
        found = gpu_containers(self._tree)
        tiers = self._tiers({container.pod_uid for container, _ in found})
        since = {holder.uid: holder.since_s for holder in self._names}
        names, cpu_samplers = {}, {}
        for container, given in found:
            uid = container.pod_uid
            namespace, name, own = container.full_name.split("/")
            began = since.setdefault(uid, time.time())
            names[GpuPod(uid, namespace, name, own, tiers.get(uid), began)] = given
            limited = [other.cgroup for other, _ in found if other.pod_uid == uid]
            cpu_samplers[uid] = self._cpu_samplers.get(uid) or CpuSampler(
                PodThreads(self._cgroups, container.pod_cgroup, limited)
            )
        self._names, self._cpu_samplers = names, cpu_samplers
        self._assign_pods()

    def _tiers(self, uids: set[str]) -> dict[str, str]:
        if not (self._rules and uids):
            return {}
        others = frozenset(uid_of_cgroup(pod) or "" for pod in self._cgroups.of_pods()) - uids
        return {pod.uid: tier for pod, tier in self._finder.with_tiers(self._rules, others)}

    def _read(self) -> list[dict[str, Any]] | None:
        if self._nvml is None:
            self.close()
            if self._ending or time.monotonic() < self._retry_at:
                return None
            self._nvml = NvmlProcess(self._root)
        reader = self._nvml
        shared = any(len({pod.uid for pod in gpu.pods}) > 1 for gpu, _ in self._gpus)
        rows = reader.read(0.8 * PERIOD_S, with_processes=shared or self._without_pods)
        if reader.devices is not None and reader.devices is not self._devices:
            self._devices = reader.devices
            self._assign_pods()
        self.problem = reader.problem or (WAITING if rows is None else None)
        # A reloaded driver fails every old handle.
        if rows and all(value is None for row in rows for value in row.values()):
            self.problem = "every NVML call fails"
        if reader.problem or (rows is not None and self.problem):
            self.close()
            self._retry_at = time.monotonic() + RETRY_S
        return rows

    def _assign_pods(self) -> None:
        gpus = [Gpu(**device["about"]) for device in self._devices]
        addresses = {
            name: gpu.pci or gpu.uuid
            for gpu, device in zip(gpus, self._devices)
            for name in device["aliases"]
        }
        for pod, names in self._names.items():
            held = {pci_address(name, addresses) for name in names}
            for gpu in gpus:
                gpu.may_be_held |= None in held
                if (gpu.pci or gpu.uuid) in held:
                    gpu.pods.append(pod)
        # NVML, once opened again, leaves out a GPU that has fallen off the bus under its pod.
        listed = {gpu.uuid for gpu in gpus}
        for gpu, _ in self._gpus:
            if gpu.uuid not in listed and (pods := [p for p in gpu.pods if p in self._names]):
                gpus.append(replace(gpu, pods=pods))
        self._history = {g.uuid: self._history.get(g.uuid, deque(maxlen=HISTORY)) for g in gpus}
        self._gpus = [(gpu, self._history[gpu.uuid]) for gpu in gpus]

    def _sample(self, rows: list[dict[str, Any]] | None) -> None:
        now = round(time.time(), 3)
        figures = {uid: cpu.measure() for uid, cpu in self._cpu_samplers.items()}
        rows = rows or [{} for _ in self._devices]
        rows += [{"lost": True} for _ in self._gpus[len(rows) :]]
        for (gpu, history), row in zip(self._gpus, rows):
            on_it = row.pop("processes", [])
            users = [figures[pod.uid] for pod in gpu.pods] or [self._of_processes(gpu, on_it)]
            # On a shared GPU, the pod that is worst off.
            users = [measured for measured in users if measured]
            for name in users[0] if users else ():
                row[name] = max(measured[name] for measured in users)
            if len(gpu.pods) > 1 and on_it:
                row["memory_mib_of_pods"] = _memory_of_pods(on_it)
            history.append(Sample(now, **row))

    def _of_processes(self, gpu: Gpu, mib_by_pid: list[tuple[int, int]]) -> dict[str, float]:
        """Return the CPU columns of a GPU that no pod holds."""
        # In a container, NVML's ids are the host's, and here they may be other processes'.
        pids = sorted(pid for pid, _ in mib_by_pid if processes.has_open(pid, "/dev/nvidia"))
        if not pids:
            return {}
        if pids != self._tree_samplers.get(gpu.uuid, [None])[0]:
            self._tree_samplers[gpu.uuid] = pids, CpuSampler(ProcessTrees(self._cgroups, pids))
        for pid in pids:
            named = f"{pid} ({files.read(f'/proc/{pid}/comm').strip()})"
            if named not in gpu.processes:
                gpu.processes.append(named)
        return self._tree_samplers[gpu.uuid][1].measure()


def _memory_of_pods(mib_by_pid: list[tuple[int, int]]) -> dict[str, int]:
    memory: Counter[str] = Counter()
    for pid, mib in mib_by_pid:
        if mib and (uid := uid_above(processes.cgroup(f"/proc/{pid}") or "")):
            memory[uid] += mib
    return dict(memory)
