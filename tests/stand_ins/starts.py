"""Acts out how systemd starts the kubelet and containerd on a stand-in node.

The kubelet's reasons to exit follow its source: ValidateKubeletConfiguration, the CPU manager's
restoreState and the memory manager's validateState. It does not use nodetune's reader.
"""

import json
import re
import shlex

import yaml

from nodetune.model import paths
from nodetune.node.apply.local import boot, pre_start, runner, start_decision, this_node
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.linux.tree import Folder
from nodetune.node.platform import Platform
from tests.stand_ins.node import CHECKPOINT

KUBELET, CONTAINERD = "kubelet.service", "containerd.service"
MEMORY_CHECKPOINT = "/var/lib/kubelet/memory_manager_state"
MEMINFO = "/sys/devices/system/node/node0/meminfo"
_FLAGS = {
    "--cpu-manager-policy": "cpuManagerPolicy",
    "--reserved-cpus": "reservedSystemCPUs",
    "--kube-reserved-cgroup": "kubeReservedCgroup",
    "--system-reserved-cgroup": "systemReservedCgroup",
    "--enforce-node-allocatable": "enforceNodeAllocatable",
    "--max-pods": "maxPods",
}


class Starts:
    def __init__(self, node, environment="/etc/default/kubelet", *flags):
        self.node, self.environment, self.flags = node, environment, flags
        self.unforeseen = lambda settings: None
        self.running, self.tries, self._log = None, 0, ""
        self.set_memory(4096)

    def set_memory(self, kib):
        self.kib = kib
        self.node.write(MEMINFO, f"Node 0 MemTotal:   {kib} kB\nNode 0 MemFree:   1 kB\n")

    def platform(self):
        snapshot = self.node.platform().snapshot
        start_decision.READS.add_to(snapshot, Folder(str(self.node.root)))
        return Platform(snapshot)

    def boot(self):
        """Up to the end of nodetune-apply.service."""
        for unit in (KUBELET, CONTAINERD):
            self.node.stop(unit)
        for folder in (paths.STARTS, "/run/eks/nodeadm"):
            for path in self.node.path(folder).glob("*"):
                path.unlink()
        node = self.platform()
        steps = boot.boot_steps(node, DesiredState(this_node.plan_for_this_hardware(node)))
        runner.run_steps(steps, self.node.executor())

    def restart(self, unit=KUBELET, most=6):
        """Returns the settings that the kubelet ends up running with, or None."""
        exits = self.node.path(f"{paths.STARTS}/{unit}.exits")
        if self.running or unit != KUBELET:
            exits.unlink(missing_ok=True)
        self.tries = 0
        while self.tries < most:
            self.tries += 1
            self.node.start(unit)
            executor, root = self.node.executor(), str(self.node.root)
            pre_start.judge(self.platform(), unit, executor, lambda _: self._log, root)
            if unit != KUBELET:
                return None
            settings = self._settings()
            error = self._error(settings)
            self.running = None if error else settings
            if not error:
                self._write_checkpoints(settings)
                break
            self._log = f'E0102 03:04:05.6 {self.tries} run.go:72] "command failed" err="{error}"'
            exits.parent.mkdir(parents=True, exist_ok=True)
            with exits.open("a") as listed:
                listed.write(f"{self.tries}\n")
        return self.running

    def left_out(self):
        return "\n".join(self.node.platform().start_notes())

    def _settings(self):
        text = self.node.read(self.environment)
        value = re.search(r'(?m)^\w+_(?:ARGS|FLAGS)="?(.*?)"?$', text)[1]
        flags = dict(word.split("=", 1) for word in [*self.flags, *shlex.split(value)])
        files = [self.node.path(flags["--config"])] if "--config" in flags else []
        if "--config-dir" in flags:
            folder = self.node.path(flags["--config-dir"])
            files += sorted(folder.rglob("*.conf")) if folder.is_dir() else [folder]
        if not all(file.exists() for file in files):
            return None
        settings = {k: v for file in files for k, v in yaml.safe_load(file.read_text()).items()}
        return settings | {key: flags[flag] for flag, key in _FLAGS.items() if flag in flags}

    def _error(self, settings):
        if settings is None:
            return "failed to read kubelet config file"
        for owner in ("kube", "system"):
            cgroup = settings.get(f"{owner}ReservedCgroup")
            if f"{owner}-reserved" in settings.get("enforceNodeAllocatable", []) and not cgroup:
                return f"invalid configuration: {owner}ReservedCgroup must be specified"
            if cgroup and settings.get("reservedSystemCPUs"):
                return f"invalid configuration: can't use reservedSystemCPUs with {cgroup}"
        for path, state in self._states(settings).items():
            if self.node.path(path).exists():
                stored = json.loads(self.node.read(path))
                if any(stored.get(key) != state.get(key) for key in ("policyName", "machineState")):
                    return f"could not restore state from checkpoint {path}"
        return self.unforeseen(settings)

    def _states(self, settings):
        policy = settings.get("cpuManagerPolicy", "none")
        memory = {"policyName": settings.get("memoryManagerPolicy", "None"), "machineState": {}}
        if memory["policyName"] == "Static":
            memory["machineState"] = {"0": {"memoryMap": {"memory": {"total": self.kib << 10}}}}
        cpus = {"policyName": policy, "defaultCpuSet": "0-7" if policy == "static" else ""}
        return {CHECKPOINT: cpus, MEMORY_CHECKPOINT: memory}

    def _write_checkpoints(self, settings):
        for path, state in self._states(settings).items():
            if not self.node.path(path).exists():
                self.node.write(path, json.dumps(state))
