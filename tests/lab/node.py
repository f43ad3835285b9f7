"""A lab node with the helpers that scenarios share."""

import base64
import json
import runpy
import subprocess
import sys
import time
from pathlib import Path

from nodetune.lab.access import HOST
from nodetune.lab.vm import Lab
from tests.stand_ins import checkpoints, device_plugin
from tests.stand_ins.nvml import FOLDER, StandInGpus

MANIFESTS = "/etc/kubernetes/manifests"
SPIN = "while :; do :; done"
FINGERPRINT = """
find /etc /boot /usr/local | sort
find /etc /boot/grub/grub.cfg /var/lib/kubelet/config.yaml -type f | sort | xargs md5sum
"""
BURSTABLE = {"requests": {"cpu": "100m"}}
GPU = {**BURSTABLE, "limits": {"nvidia.com/gpu": 1}}
# Each container's first act is to note its pod's cgroup, with the weight and idle flag there.
_FIRST_ACT = """
for d in /cgroups/kubepods*/*pod$POD* /cgroups/kubepods*/*/*pod$POD*; do
    [ -d $d ] && read idle < $d/cpu.idle && read weight < $d/cpu.weight &&
        echo $weight $idle /sys/fs/cgroup/${d#/cgroups/} > /notes/$NAME
done
trap exit TERM
"""


def manifest(
    name, script="sleep 99999", tier=None, resources=BURSTABLE, namespace="default", **env
):
    variables = [{"name": key, "value": value} for key, value in {"NAME": name, **env}.items()]
    mounts = {"cgroups": "/sys/fs/cgroup", "notes": "/run/notes"}
    container = {
        "name": "main",
        "image": "localhost/busybox:lab",
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", f"POD=`echo $UID_ | tr - _`\n{_FIRST_ACT}({script}) & wait"],
        "env": [
            *variables,
            {"name": "UID_", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
        ],
        "resources": resources,
        "volumeMounts": [{"name": key, "mountPath": f"/{key}"} for key in mounts],
    }
    labels = {"nodetune.io/tier": tier} if tier else {}
    volumes = [
        {"name": k, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}
        for k, path in mounts.items()
    ]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": namespace,
            "labels": labels,
            "annotations": {"run": str(time.time_ns())},
        },
        "spec": {
            "hostNetwork": True,
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": volumes,
        },
    }


def statuses(result):
    return {check["id"]: check["status"] for check in result["checks"]}


class LabNode(Lab):
    program = (sys.executable, "-m", "nodetune.cli")

    def nodetune(self, command, *options, expect=0):
        done = subprocess.run(
            [*self.program, command, self.inventory, "--json", *options],
            capture_output=True, text=True, stdin=subprocess.DEVNULL, cwd=self.folder,
        )  # fmt: skip
        assert done.stdout, done.stderr
        result = json.loads(done.stdout)["hosts"][HOST]
        failed = [check for check in result.get("checks", []) if check["status"] == "fail"]
        assert done.returncode == expect, failed or result
        return result

    def connection(self):
        """Its data in the inventory."""
        return runpy.run_path(self.inventory)["lab"][0][1]

    def profile(self, text):
        (self.folder / "profile.toml").write_text(text)
        return "--profile", self.folder / "profile.toml"

    def write(self, files):
        script = (
            "import json, pathlib, sys\n"
            "for path, text in json.load(sys.stdin).items():\n"
            "    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)\n"
            "    pathlib.Path(path).write_text(text)"
        )
        self.run(f"python3 -c '{script}'", json.dumps(files))

    def commands_run(self):
        """By the inventory's user, in this boot."""
        count = "journalctl -b _COMM=sudo -o cat | grep -c '^ *lab : .*USER=root' || true"
        return int(self.run(count))

    def failed_checks(self, *options):
        checks = self.nodetune("verify", *options, expect=1)["checks"]
        return {check["id"]: check["detail"] for check in checks if check["status"] == "fail"}

    def tool(self, name, *arguments):
        """pyinfra or pytest, from the checkout, as their users run them."""
        command = [Path(sys.executable).with_name(name), *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, cwd=Path(__file__).parents[2]
        )

    def wait_for(self, script, seconds=240):
        self.wait_until(script, script, print, seconds)

    def reboot(self):
        boot = self.run("cat /proc/sys/kernel/random/boot_id").strip()
        self.run("systemd-run --on-active=1 --timer-property=AccuracySec=100ms systemctl reboot")
        self.wait_for(f"! grep {boot} /proc/sys/kernel/random/boot_id", 400)

    def wait_for_kubelet(self):
        self.wait_for("busybox wget -q -O- http://127.0.0.1:10248/healthz")

    def start_device_plugin(self, numa_nodes=""):
        """Gives the kubelet two GPUs, or one on each of these nodes, until the next boot."""
        self.run(
            f"base64 -d > /run/device-plugin; systemd-run python3 /run/device-plugin {numa_nodes}",
            base64.b64encode(device_plugin.zipapp()).decode(),
        )
        self.wait_for(f"grep GPU-1 {checkpoints.DEVICES}")

    def load_gpu_driver(self, folder, *states):
        """Loads the stand-in for NVIDIA's driver, built in `folder`, until the next boot."""
        gpus = StandInGpus(folder)
        gpus.load_driver(*states)
        # The GPU Operator mounts its driver there too; nothing on Debian's /run can be loaded.
        driver = "/run/nvidia/driver"
        self.run(f"mkdir -p {driver}; mountpoint -q {driver} || mount -t tmpfs none {driver}")
        for path in (gpus.library, gpus.state):
            copy = f"mkdir -p /{FOLDER}; cd /{FOLDER}; base64 -d > new; mv new {path.name}"
            self.run(copy, base64.b64encode(path.read_bytes()).decode())

    def start_pods(self, *manifests):
        """Returns each pod's cgroup."""
        names = [pod["metadata"]["name"] for pod in manifests]
        for name, pod in zip(names, manifests, strict=True):
            self.run(f"cat > /run/pod && mv /run/pod {MANIFESTS}/{name}.json", json.dumps(pod))
        return [self.first_act(name)[2] for name in names]

    def first_act(self, name):
        self.wait_for(f"test -s /run/notes/{name}")
        weight, idle, cgroup = self.run(f"cat /run/notes/{name}").split()
        return int(weight), idle == "1", cgroup

    def remove_pods(self):
        self.run(f"rm -f {MANIFESTS}/*.json /run/notes/*")
        self.wait_for("! find /sys/fs/cgroup/kubepods* -maxdepth 2 | grep -E 'pod[0-9a-f_-]{32}'")

    def setting(self, cgroup):
        """`idle`, or the weight."""
        idle, weight = self.run(f"cat {cgroup}/cpu.idle {cgroup}/cpu.weight").split()
        return "idle" if idle == "1" else int(weight)

    def invocations(self):
        units = "kubelet containerd irqbalance nodetune-agent nodetune-apply"
        return self.run(f"systemctl show -p InvocationID {units}")
