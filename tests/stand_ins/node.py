"""A stand-in for a node: a folder of files, with systemd and GRUB's generator acted out.

GRUB's drop-ins are sourced by a real shell. tests/lab covers the same ground on a real node.
"""

import functools
import json
import re
import shutil
import subprocess
import uuid
from pathlib import Path

from nodetune.files.resources import PACKAGE
from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.model.example import example_snapshot
from nodetune.node.apply.executor import Executor
from nodetune.node.apply.local.confirm import confirm_or_undo_kubelet
from nodetune.node.apply.preflight import preflight
from nodetune.node.apply.reads import reads_for
from nodetune.node.apply.scheduling import Consent, schedule
from nodetune.node.boot.grub_files import CONFIG as GRUB_CONFIG
from nodetune.node.knobs import features
from nodetune.node.knobs.boot import trial_boot
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.linux import cmdline
from nodetune.node.linux.tree import Folder
from nodetune.node.platform import Platform
from nodetune.node.pods.live_work import NodePrograms
from nodetune.node.snapshots.collect import collect
from nodetune.planning.planner import make_plan
from nodetune.profiles import loading
from tests.stand_ins import checkpoints

CHECKPOINT = "/var/lib/kubelet/cpu_manager_state"
KUBELET_CONFIG = "/var/lib/kubelet/config.yaml"
_GUEST = PACKAGE / "lab/guest"
_UNITS = "/usr/lib/systemd/system"
_FILES = {
    "/proc/sys/kernel/osrelease": "6.12.0",
    "/proc/sys/kernel/numa_balancing": "1",
    "/proc/sys/vm/stat_interval": "1",
    "/proc/irq/default_smp_affinity": "ff",
    **{f"/proc/irq/{irq}/smp_affinity_list": "0-7" for irq in (24, 25, 26)},
    "/sys/devices/system/cpu/nohz_full": "(null)",
    "/sys/devices/virtual/workqueue/cpumask": "ff",
    "/sys/fs/cgroup/cgroup.controllers": "cpuset cpu memory",
    "/sys/fs/cgroup/system.slice/cpu.weight": "100",
    "/sys/fs/cgroup/system.slice/cpuset.cpus.effective": "0-7",
    **dict.fromkeys(["/usr/bin/python3", "/usr/lib/systemd/systemd", "/boot/vmlinuz-6.12.0"], ""),
    "/usr/sbin/grub-mkconfig": "# reads /etc/default/grub.d",
    "/etc/default/grub": 'GRUB_CMDLINE_LINUX_DEFAULT="quiet"',
    "/etc/default/kubelet": "KUBELET_EXTRA_ARGS=",
    "/etc/default/irqbalance": "#IRQBALANCE_BANNED_CPULIST=",
    f"{_UNITS}/irqbalance.service": "[Service]\nEnvironmentFile=-/etc/default/irqbalance",
    f"{_UNITS}/containerd.service": "[Service]\nExecStart=/usr/bin/containerd",
}
_FROM_THE_LAB = {
    f"{_UNITS}/kubelet.service": "kubelet.service",
    f"{_UNITS}/kubelet.service.d/10-kubeadm.conf": "10-kubeadm.conf",
    KUBELET_CONFIG: "kubelet-config.yaml",
    "/etc/containerd/config.toml": "containerd.toml",
}
_SERVICES = ("systemd-journald", "kubelet", "containerd", "irqbalance")


class _Unchanging(Folder):
    """A folder for the length of one snapshot, which looks at the same paths again and again."""

    def __init__(self, root):
        super().__init__(root)
        self._link, self.resolve = functools.cache(self._link), functools.cache(self.resolve)
        self._names = functools.cache(self._names)


class StandInNode:
    def __init__(self, root):
        self.root = root
        self.commands = []
        self.failing = None
        self.on_command = lambda line: None
        self.kubelet_failure = None
        self.profile = None
        self.sandbox_labels = {}
        self.compute_apps = ""  # what nvidia-smi lists; None where it fails
        self.facts = {"root": True, "kubelet_version": "Kubernetes v1.34.3", "nri": "off"}
        self.facts["boot_mount"] = ["/dev/vda1", "ext4"]
        for path, text in {**example_snapshot(2, 2, 0).files, **_FILES}.items():
            if "/pci/" not in path:
                self.write(path, text + "\n")
        for path, name in _FROM_THE_LAB.items():
            self.write(path, (_GUEST / name).read_text())
        for folder in ("/etc/systemd/system/multi-user.target.wants", "/run/systemd/units"):
            self.path(folder).mkdir(parents=True)
        self.checkpoint("none")
        self.update_grub()
        self.reboot()

    def copy_from(self, other):
        """Takes the state of another stand-in, which is quicker than reaching it again."""
        shutil.rmtree(self.root)
        shutil.copytree(other.root, self.root, symlinks=True, copy_function=shutil.copy)
        self.commands, self.profile = list(other.commands), other.profile

    def path(self, path):
        return self.root / path.lstrip("/")

    def read(self, path):
        return self.path(path).read_text()

    def write(self, path, text):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)

    def persistent_files(self):
        found = [path for top in ("etc", "boot", "usr") for path in (self.root / top).rglob("*")]
        return {
            str(path.relative_to(self.root)): path.read_bytes() if path.is_file() else None
            for path in found
            if "usr/local" not in str(path) or path.is_file()
        }

    def checkpoint(self, policy, shared="", **held):
        entries = {uid: {"main": cpus} for uid, cpus in held.items()}
        state = {"policyName": policy, "defaultCpuSet": shared, "entries": entries}
        self.write(CHECKPOINT, json.dumps(state))

    def run_pod(self, gpu=False, name=None, labels=(), static=False):
        uid = uuid.uuid4().hex if static else str(uuid.uuid4())
        if name:
            parent = self.pod_cgroup(uid).rpartition("/")[2]
            spec = {
                "linux": {"cgroupsPath": f"{parent}:cri-containerd:{uid}"},
                "annotations": {
                    "io.kubernetes.cri.sandbox-name": name,
                    "io.kubernetes.cri.container-type": "sandbox",
                },
            }
            self.sandbox_labels[uid] = labels
            bundle = f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{uid}"
            self.write(f"{bundle}/config.json", json.dumps(spec))
        self.write(f"{self.pod_cgroup(uid)}/cgroup.events", "populated 1\n")
        if gpu:
            self.write(checkpoints.DEVICES, checkpoints.devices({uid: ["GPU-0"]}))
        return uid

    def run_daemon_set_pod(self, gpu=False):
        labels = {"controller-revision-hash": "5f7c9d8b6", "pod-template-generation": "1"}
        return self.run_pod(gpu, "nvidia-dcgm-exporter-x7k2p", labels)

    def run_slurm_job(self, number=4711):
        scope = "/sys/fs/cgroup/system.slice/slurmstepd.scope"
        for cgroup in (scope, f"{scope}/system", f"{scope}/job_{number}"):
            self.write(f"{cgroup}/cgroup.events", "populated 1\nfrozen 0\n")

    def pod_cgroup(self, uid):
        return f"/sys/fs/cgroup/kubepods.slice/kubepods-pod{uid.replace('-', '_')}.slice"

    def add_gpu(self):
        for name, value in {"class": "0x030200", "vendor": "0x10de", "numa_node": "0"}.items():
            self.write(f"/sys/bus/pci/devices/0000:17:00.0/{name}", f"{value}\n")

    def platform(self):
        snapshot = collect(_Unchanging(str(self.root)), reads_for(self.profile), self._programs())
        snapshot.facts.update(self.facts)
        return Platform(snapshot)

    def desired(self, **tables):
        profile = self.profile = loading.merge([loading.check(tables, "test")])
        node = self.platform()
        return DesiredState(node.fit(make_plan(node.machine, profile, node.plan)), b"program")

    def problems(self, **tables):
        desired = self.desired(**tables)
        return "\n".join(preflight.problems(self.platform(), desired))

    def converge(self, desired, consent=Consent.NONE):
        """Returns what was done and what is pending, as text."""
        steps = schedule(self.platform(), desired, consent)
        executor = self.executor()
        for step in steps:
            if step.now:
                executor.execute(step.now)
        if errors := [step.error for step in steps if step.error]:
            raise NodetuneError("; ".join(errors))
        return [str(c) for s in steps for c in s.now], [str(c) for s in steps for c in s.later]

    def execute(self, changes):
        return self.executor().execute(changes)

    def executor(self):
        return Executor(str(self.root), self._run, self._programs())

    def apply(self, **tables):
        return self.converge(self.desired(**tables))

    def rollback(self):
        return self.converge(DesiredState(None))

    def start(self, unit):
        self.stop(unit)
        self.path(paths.invocation_link(unit)).symlink_to(uuid.uuid4().hex)

    def stop(self, unit):
        self.path(paths.invocation_link(unit)).unlink(missing_ok=True)

    def reboot(self):
        line = self.read(GRUB_CONFIG).split("/vmlinuz-6.12.0")[1].splitlines()[0]
        counter = "/boot/grub/nodetune.env"
        if on_trial := self.path(counter).exists():
            self.write(counter, self.read(counter).replace("tries=1", "tries=0"))
        self.write(
            "/proc/cmdline", line.replace(cmdline.TRIAL_VARIABLE, cmdline.TRIAL_WORDS * on_trial)
        )
        self.write("/proc/sys/kernel/random/boot_id", str(uuid.uuid4()))
        for service in _SERVICES:
            self.start(f"{service}.service")
        if on_trial and trial_boot.is_open(self.platform()):
            self.execute(trial_boot.uninstall(self.platform()))
        if (booted := self.platform()).plan:
            desired = DesiredState(booted.plan, switched_off=booted.switched_off)
            self.execute(features.changes(booted, desired))

    def update_grub(self, target=None):
        script = (
            "set -e; for f in etc/default/grub etc/default/grub.d/*.cfg; do "
            '[ ! -e "$f" ] || . "./$f"; '
            'done; printf "%s %s" "$GRUB_CMDLINE_LINUX" "$GRUB_CMDLINE_LINUX_DEFAULT"'
        )
        line = subprocess.check_output(["sh", "-c", script], cwd=self.root, text=True)
        entry = f"menuentry 'Linux' {{\n\tlinux /vmlinuz-6.12.0 ro {line}\n\tinitrd /initrd\n}}"
        section = f"### BEGIN /etc/grub.d/10_linux ###\n{entry}\n### END\nsource custom.cfg\n"
        Path(target).write_text(section) if target else self.write(GRUB_CONFIG, section)

    def _programs(self):
        return NodePrograms(Folder(str(self.root)), self.answer)

    def answer(self, command):
        if "nvidia-smi" in command:
            if self.compute_apps is None:
                raise NodetuneError("`nvidia-smi` failed: Driver/library version mismatch")
            return self.compute_apps
        # containerd's filters: a comma means "and", and a bare field must be present.
        required = set(re.findall(r'labels\."([^"]+)"', command[-1]))
        return "".join(f"{id_}\n" for id_, has in self.sandbox_labels.items() if required <= {*has})

    def _run(self, command):
        line = " ".join(command)
        self.commands.append(line)
        self.on_command(line)
        if self.failing and self.failing in line:
            raise NodetuneError(f"`{line}` failed")
        match command:
            case ["grub-mkconfig", "-o", target]:
                self.update_grub(target)
            case [paths.PROGRAM, "confirm"]:
                confirm_or_undo_kubelet(
                    self.platform(), lambda kubelet: self.kubelet_failure, self.execute
                )
            case ["systemctl", "restart", unit]:
                self.start(unit)
            case ["systemctl", "stop", unit]:
                self.stop(unit)
            case ["systemctl", "set-property", "--runtime", unit, assignment]:
                name, value = assignment.split("=")
                file = "cpu.weight" if name == "CPUWeight" else "cpuset.cpus.effective"
                cgroups = self.path("/sys/fs/cgroup")
                folder = next(cgroups.glob(f"*.slice/{unit}"), cgroups / unit)
                folder.mkdir(exist_ok=True)
                (folder / file).write_text(value + "\n")
