"""A lab node with the helpers that scenarios share."""

import io
import json
import runpy
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from xml.etree import ElementTree

from nodetune.lab.access import HOST
from nodetune.lab.vm import Lab
from nodetune.model.errors import NodetuneError
from tests.lab import bytecode
from tests.stand_ins import checkpoints, device_plugin
from tests.stand_ins.nvml import FOLDER, StandInGpus

MANIFESTS = "/etc/kubernetes/manifests"
SPIN = "while :; do :; done"
GATE = "until [ -e /notes/go ]; do sleep 1; done; "
SPIN_ON_7 = f"taskset 80 sh -c '{SPIN}'"
BOOT_ID = "cat /proc/sys/kernel/random/boot_id"
FINGERPRINT = """
find /etc /boot /usr/local | sort
find /etc /boot/grub/grub.cfg /var/lib/kubelet/config.yaml -type f | sort | xargs md5sum
"""
PROBE_IS_GONE = f"""
! systemctl is-active nodetune-probe && ! ls -d /run/nodetune-probe &&
! ls {MANIFESTS} | grep probe && ! find /sys/fs/cgroup/kubepods* | grep -E 'pod[0-9a-f]{{32}}'
"""
# For a second image, which the scenarios that need any of them share.
FULL_PACKAGES = ("linux-image-amd64", "cloud-init")
BURSTABLE = {"requests": {"cpu": "100m"}}
GPU = {**BURSTABLE, "limits": {"nvidia.com/gpu": 1}}
_ON_THE_BUS = """
mount -t tmpfs none /sys/bus/pci/devices; cd /sys/bus/pci/devices
for bus in {}; do
    mkdir 0000:$bus:00.0; echo 0x030200 > 0000:$bus:00.0/class; echo 0x10de > 0000:$bus:00.0/vendor
done
"""
# Each container's first act is to note its pod's cgroup, with the weight and idle flag there.
# The systemd driver writes the dashes of its UID as underscores, and cgroupfs does not.
_FIRST_ACT = """
POD=`echo $UID_ | tr - '?'`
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
        "command": ["sh", "-c", f"{_FIRST_ACT}({script}) & wait"],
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


def cpu(request, limit=None):
    return {"requests": {"cpu": request}, **({"limits": {"cpu": limit}} if limit else {})}


def statuses(result):
    return {check["id"]: check["status"] for check in result["checks"]}


class LabNode(Lab):
    program = (sys.executable, "-m", "nodetune.cli")

    def run(self, script, stdin=""):
        done = self._over_one_login(script, stdin.encode() if isinstance(stdin, str) else stdin)
        if done.returncode:
            raise NodetuneError(f"{script[:200]} failed: {done.stderr.decode()[-2000:]}")
        return done.stdout.decode()

    def succeeds(self, script):
        return self._over_one_login(script, b"").returncode == 0

    def log_out(self):
        """End the shared login, which would hang while the node is down."""
        subprocess.run([*self._shared_ssh(), "-O", "exit", HOST], capture_output=True)

    def _over_one_login(self, script, stdin):
        """A login costs an emulated CPU far more than most scripts do."""
        command = [*self._shared_ssh(), HOST, script]
        return subprocess.run(command, input=stdin, capture_output=True, timeout=400)

    def _shared_ssh(self):
        *ssh, _ = self.ssh_command()
        options = ["ControlMaster=auto", "ControlPersist=600", f"ControlPath={self.folder}/login"]
        return [*ssh, *(f"-o{option}" for option in options)]

    def _await_start(self, progress):
        started = time.monotonic()
        super()._await_start(progress)
        if not self.spec.image:
            files = bytecode.compiled(self.spec.release).iterdir()
            self.write({f"{bytecode.FOLDER}/{path.name}": path.read_bytes() for path in files})
        progress(f"The boot took {time.monotonic() - started:.0f} s")

    def nodetune(self, command, *options, expect=0):
        started = time.monotonic()
        if "--reboot" in options:
            self.log_out()
        done = subprocess.run(
            [*self.program, command, self.inventory, "--json", *options],
            capture_output=True, text=True, stdin=subprocess.DEVNULL, cwd=self.folder,
        )  # fmt: skip
        print("nodetune", command, *options, f"took {time.monotonic() - started:.0f} s")
        print(done.stderr)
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
        """Write text or bytes to each path."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, content in files.items():
                data = content.encode() if isinstance(content, str) else content
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
        self.run("tar -x --touch --overwrite -C /", archive.getvalue())

    def commands_run(self):
        """By the inventory's user, in this boot."""
        count = "journalctl -b _COMM=sudo -o cat | grep -c '^ *lab : .*USER=root' || true"
        return int(self.run(count))

    def failed_checks(self, *options):
        checks = self.nodetune("verify", *options, expect=1)["checks"]
        return {check["id"]: check["detail"] for check in checks if check["status"] == "fail"}

    def checks_of(self, *selection):
        """Run a part of verify/ with pytest. Return each check's status and message, by its id."""
        report = self.folder / "checks.xml"
        hosts = f"--hosts=ssh://{HOST}", f"--ssh-config={self.ssh_config}"
        done = self.tool("pytest", *selection, *hosts, f"--junit-xml={report}")
        assert done.returncode in (0, 1), done.stdout + done.stderr
        checks = {}
        for case in ElementTree.parse(report).iter("testcase"):
            name = case.get("name").removeprefix("test_").partition("[")[0]
            checks[name] = ("pass", "")
            for tag, status in {"failure": "fail", "error": "fail", "skipped": "skip"}.items():
                for outcome in case.iter(tag):
                    checks[name] = (status, outcome.get("message"))
        report.unlink()
        return checks

    def probe_pods(self):
        """The checks of the pod probe alone, in half the time of a whole `verify`."""
        return self.checks_of("verify/test_throttling.py")

    def tool(self, name, *arguments):
        """pyinfra or pytest, from the checkout, as their users run them."""
        command, started = [Path(sys.executable).with_name(name), *arguments], time.monotonic()
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=Path(__file__).parents[2]
        )
        print(name, *arguments, f"took {time.monotonic() - started:.0f} s")
        return done

    def wait_for(self, script, seconds=240):
        self.wait_until(script, script, print, seconds)

    def reboot(self):
        boot = self.run(BOOT_ID).strip()
        self.run("systemd-run --on-active=1 --timer-property=AccuracySec=100ms systemctl reboot")
        self.log_out()
        deadline = time.monotonic() + 400
        # With a login of its own each time, since the old boot may yet answer one.
        while not super().succeeds(f"! grep {boot} /proc/sys/kernel/random/boot_id"):
            assert time.monotonic() < deadline, f"it has not rebooted; see {self.console}"
            time.sleep(2)

    def wait_for_kubelet(self):
        self.wait_for("busybox wget -q -O- http://127.0.0.1:10248/healthz")

    def start_device_plugin(self, numa_nodes=""):
        """Gives the kubelet two GPUs, or one on each of these nodes, until the next boot."""
        self.write({"/run/device-plugin": device_plugin.zipapp()})
        self.run(f"systemd-run python3 /run/device-plugin {numa_nodes}")
        self.wait_for(f"grep GPU-1 {checkpoints.DEVICES}")

    def load_gpu_driver(self, folder, *states, kind=StandInGpus):
        """Loads the stand-in for NVIDIA's driver, built in `folder`, until the next boot."""
        gpus = kind(folder)
        gpus.load_driver(*states)
        # The GPU Operator mounts its driver there too; nothing on Debian's /run can be loaded.
        driver = "/run/nvidia/driver"
        self.run(f"mkdir -p {driver}; mountpoint -q {driver} || mount -t tmpfs none {driver}")
        for path in gpus.library.parent.iterdir():
            copy = f"mkdir -p /{FOLDER}; cd /{FOLDER}; cat > new; mv new {path.name}"
            self.run(copy, path.read_bytes())

    def show_gpus_on_the_bus(self, *buses):
        """Makes sysfs agree with the stand-in, whose GPUs are on the buses c1, c2 and so on."""
        self.run(_ON_THE_BUS.format(" ".join(buses)))

    def start_pods(self, *manifests):
        """Returns each pod's cgroup."""
        names = [pod["metadata"]["name"] for pod in manifests]
        # The kubelet must not read half of a file.
        self.write(
            {
                f"/etc/kubernetes/new/{name}.json": json.dumps(pod)
                for name, pod in zip(names, manifests, strict=True)
            }
        )
        self.run(f"mv /etc/kubernetes/new/* {MANIFESTS}; rmdir /etc/kubernetes/new")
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

    def settings(self, cgroups):
        return [self.setting(cgroup) for cgroup in cgroups]

    def shares(self, cgroups):
        """Open the GATE, and return each cgroup's part of the CPU time that they then use."""
        files = " ".join(f"{cgroup}/cpu.stat" for cgroup in cgroups)
        usage = f"awk '/usage_usec/ {{print $2}}' {files}"
        read = self.run(f"touch /run/notes/go; sleep 5; {usage}; sleep 10; {usage}").split()
        before, after = read[: len(cgroups)], read[len(cgroups) :]
        used = [int(now) - int(then) for then, now in zip(before, after, strict=True)]
        return [part / sum(used) for part in used]

    def invocations(self):
        units = "kubelet containerd irqbalance nodetune-agent nodetune-apply"
        return self.run(f"systemctl show -p InvocationID {units}")
