"""Baked images, booted."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from nodetune.files.resources import PACKAGE
from nodetune.lab import tools
from nodetune.lab.image import base_image, kernel_and_initrd
from nodetune.lab.vm import Spec
from nodetune.model import paths
from tests.lab import bytecode, nodeadm_layout
from tests.lab.control_plane import ControlPlane, eventually
from tests.lab.node import BOOT_ID, FINGERPRINT, FULL_PACKAGES, MANIFESTS, manifest
from tests.stand_ins import nodeadm
from tests.stand_ins.node import CHECKPOINT

PIPELINES = Path(__file__).parents[2] / "pipelines"
WITH_NODETUNE = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
# Each start leaves a line on the disk, whichever boot it is in.
WITNESS = manifest("at-boot", f"{BOOT_ID} >> /starts/pod; sync; sleep 99999", tier="batch")
WITNESS["spec"]["containers"][0]["volumeMounts"].append({"name": "starts", "mountPath": "/starts"})
WITNESS["spec"]["volumes"].append({"name": "starts", "hostPath": {"path": "/var/tmp"}})
# As a join can, it gives the kubelet settings that ours must overrule.
USER_DATA = f"""#cloud-config
bootcmd: ["{BOOT_ID} >> /var/tmp/bootcmd; sync"]
runcmd:
  - {BOOT_ID} >> /var/tmp/user-data; sync
  - "echo 'cpuManagerPolicy: none' >> /var/lib/kubelet/config.yaml"
  - "echo 'systemReservedCgroup: /system.slice' >> /var/lib/kubelet/config.yaml"
  - systemctl restart kubelet
"""
# A kubelet answers for a while before its CPU and memory managers start, and may end then.
STEADY_KUBELET = f"""
start=`systemctl show --value -p InvocationID kubelet`
healthy() {{ busybox wget -q -O- http://127.0.0.1:10248/healthz; }}
healthy && sleep 15 && healthy && test -s {CHECKPOINT} &&
    test "$start" = "`systemctl show --value -p InvocationID kubelet`"
"""
AKS_FLAGS = "KUBELET_FLAGS=--config=/var/lib/kubelet/config.yaml"
FIXED_ARGUMENTS = (
    "root=/dev/vda1 ro console=ttyS0 norandmaps mitigations=off oops=panic panic=1 quiet"
)

# As kubeadm's packages leave a node: the kubelet has no configuration, and exits until it joins.
UNJOINED = """
cp kubernetes/bin/kubeadm root/usr/bin; rm root/var/lib/kubelet/config.yaml
sed -i 's|--config=|--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf &|
    s|--config=|--kubeconfig=/etc/kubernetes/kubelet.conf &|' \\
    root/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf
"""


def baked_disk(folder, *options, prepare="true"):
    """The lab's disk, baked as a folder. GRUB finds the new file system by the old one's UUID."""
    base = base_image(Spec.release, (), print) / "disk.raw"
    (folder / "pod.json").write_text(json.dumps(WITNESS))
    system = shlex.quote(f"{base}?offset=1048576")
    script = f"""
    exec >&2  # a failure shows only standard error
    mkdir root; debugfs -R 'rdump / root' {system}
    cp {shlex.quote(str(bytecode.compiled(Spec.release)))}/* root{bytecode.FOLDER}
    cp pod.json root{MANIFESTS}; {prepare}
    {shlex.join([sys.executable, "-m", "nodetune.cli", "bake", "--root", "root", *options])}
    mv root/etc/ssh/ssh_host_*_key .  # verify refuses it, and nothing in the lab makes another
    {shlex.quote(sys.executable)} -m nodetune.cli verify --root root
    mv ssh_host_*_key root/etc/ssh
    head -c 1M {shlex.quote(str(base))} > disk.raw; truncate -s 4G disk.raw
    uuid=$(debugfs -R stats {system} | sed -n 's/^Filesystem UUID: *//p')
    mke2fs -q -t ext4 -L labroot -U $uuid -d root -E offset=1048576 disk.raw 4095M; rm -r root
    """
    tools.run("fakeroot", "sh", "-ec", script, cwd=folder)
    return folder / "disk.raw"


def reboots(lab):
    return lab.console.read_text(errors="replace").count("rebooting to load the kernel arguments")


def verified(lab):
    lab.wait_for_kubelet()
    return {check["id"]: check for check in lab.nodetune("verify", "--quick")["checks"]}


@pytest.fixture(scope="module")
def built(boot, tmp_path_factory):
    """A capture of the small shape, and an image for any shape that real Packer baked over SSH."""
    folder = tmp_path_factory.mktemp("built")
    tools.install(folder, "packer")
    vm = boot(packages=FULL_PACKAGES)
    assert vm.tool("nodetune", "capture", vm.inventory, "--out", folder).returncode == 0
    running, login = vm.invocations(), vm.connection()
    variables = {
        "host": login["ssh_hostname"],
        "port": login["ssh_port"],
        "user": login["ssh_user"],
        "key_file": login["ssh_key"],
        "profile": vm.profile('first_boot = "reboot"')[1],
    }
    options = [f"-var={name}={value}" for name, value in variables.items()]
    environment = {**WITH_NODETUNE, "CHECKPOINT_DISABLE": "1", "PACKER_CONFIG_DIR": str(folder)}
    packer = [folder / "bin/packer", "build", *options, PIPELINES / "packer"]
    subprocess.run(packer, env=environment, cwd=folder, check=True)
    assert vm.invocations() == running, "baking started something"

    baked = vm.run(FINGERPRINT)
    again = ["--data", f"nodetune_profile={variables['profile']}", "deploys/bake.py"]
    done = vm.tool("pyinfra", "-y", vm.inventory, *again)
    assert (done.returncode, vm.run(FINGERPRINT)) == (0, baked), done.stderr

    vm.run("systemctl stop kubelet")
    vm.write({f"{MANIFESTS}/at-boot.json": json.dumps(WITNESS)})
    vm.run(": > /etc/machine-id; sync")
    vm.cut_power()
    (folder / "user-data").write_text(USER_DATA)
    return SimpleNamespace(
        image=vm.disk, user_data=folder / "user-data", capture=folder / "lab-node.tar.gz"
    )


def test_a_known_shape_is_tuned_on_its_first_boot_and_rolls_back(start, built, tmp_path):
    lab = start(image=baked_disk(tmp_path, "--machine", str(built.capture)))
    assert lab.first_act("at-boot")[1], "the pod was not idle at its first act"
    assert verified(lab)["isolated_cpus_are_nohz_full"]["status"] == "pass"
    assert (reboots(lab), lab.nodetune("apply", "--dry")["state"]) == (0, "unchanged")

    weight = "cat /sys/fs/cgroup/system.slice/cpu.weight"
    assert lab.run(f"nodetune-node off > /dev/null; {weight}") == "100\n"
    lab.nodetune("rollback", "--yes", expect=3)
    assert "isolcpus" not in lab.run("cat /boot/grub/grub.cfg")
    assert lab.run("grep -rl nodetune /etc/ /boot/grub /usr/local | grep -v manifests; true") == ""
    assert '"policyName":"none"' in lab.run("cat /var/lib/kubelet/cpu_manager_state")


def test_any_shape_reboots_once_before_pods_and_cloud_init_and_replans(start, built):
    lab = start(image=built.image, user_data=built.user_data, sockets=2)
    lab.wait_for("test -s /var/tmp/user-data -a -s /var/tmp/pod")
    assert (reboots(lab), lab.first_act("at-boot")[1]) == (1, True)
    for witness in ("pod", "bootcmd", "user-data"):
        assert lab.run(f"cat /var/tmp/{witness}") == lab.run(BOOT_ID), witness
    assert verified(lab)["isolated_cpus_are_nohz_full"]["status"] == "pass"
    assert "nohz_full=2-7 " in lab.run("cat /proc/cmdline")

    lab.run("sync")
    lab.cut_power()
    lab.spec = replace(lab.spec, sockets=1)
    lab.power_on(print)
    assert verified(lab)["no_reboot_is_pending"]["status"] == "pass"
    assert (reboots(lab), "nohz_full=2-3 " in lab.run("cat /proc/cmdline")) == (1, True)
    assert len(lab.run("cat /var/tmp/user-data").split()) == 1


def test_a_boot_that_ignores_the_arguments_causes_no_loop(start, tmp_path):
    """The hypervisor gives it its kernel and arguments, which nothing on its disk shows."""
    (tmp_path / "profile.toml").write_text('first_boot = "reboot"')
    disk = baked_disk(tmp_path, "--profile=profile.toml", prepare="cp root/boot/[iv]* .")
    lab = start(image=disk, devices=(*kernel_and_initrd(tmp_path), "-append", FIXED_ARGUMENTS))
    assert (reboots(lab), lab.first_act("at-boot")[1]) == (1, True)
    lab.reboot()
    lab.wait_for_kubelet()
    lab.wait_for("systemctl is-system-running --wait")
    assert reboots(lab) == 1
    assert "did not take" in str(lab.nodetune("status", expect=3)["notes"])
    failed = lab.failed_checks("--quick")
    assert "did not take" in failed.pop("no_reboot_is_pending")
    assert list(failed) == ["isolated_cpus_are_nohz_full", "node_matches_its_plan"]


def test_by_default_the_arguments_are_deferred_and_the_rest_outlasts_a_kubeadm_join(
    start, tmp_path
):
    tools.install(tmp_path / "kubernetes", "kubernetes-node 1.34.*")
    lab = start(image=baked_disk(tmp_path, prepare=UNJOINED))
    theirs = {
        "cpuManagerPolicy": "none",
        "systemReservedCgroup": "/system.slice",
        "makeIPTablesUtilChains": False,
    }
    (tmp_path / "plane").mkdir()
    with ControlPlane(tmp_path / "plane") as plane:
        plane.start()
        plane.join_by_kubeadm(lab, "joined", theirs)
        registered = eventually(lambda: plane.call("GET", "/api/v1/nodes/joined"))
        assert registered["status"]["allocatable"]["cpu"] == "2"
        assert (reboots(lab), lab.first_act("at-boot")[1]) == (0, True)
        checks = verified(lab)
        assert "deferred" in checks["no_reboot_is_pending"]["detail"]
        assert checks["kubelet_runs_the_static_cpu_manager"]["status"] == "pass"
        status = lab.nodetune("status", expect=3)
        assert (status["state"], "deferred" in str(status["notes"])) == ("pending", True)


def restart_kubelet(lab, unit="kubelet"):
    """Waits until the kubelet has stayed up. Returns its CPU manager's policy, and its exits."""
    lab.run(f"systemctl restart {unit}")
    lab.wait_for(STEADY_KUBELET, 600)
    exits = lab.run(f"cat {paths.STARTS}/kubelet.service.exits 2> /dev/null || true").split()
    return json.loads(lab.run(f"cat {CHECKPOINT}"))["policyName"], len(exits)


class TestConfigurationThatArrivesAtBoot:
    """The tests are steps, in order, on one node in nodeadm's layout."""

    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls, start_shared, tmp_path_factory):
        folder = tmp_path_factory.mktemp("nodeadm")
        # The kubelet makes kubeReserved the limit of the slice that it runs in.
        theirs = {
            "enforceNodeAllocatable": ["pods", "kube-reserved"],
            "kubeReserved": {"memory": "600Mi"},
        }
        user_data = {nodeadm.USER_DATA: nodeadm.node_config(kubelet={"config": theirs})}
        for path, text in (nodeadm_layout.FILES | user_data).items():
            (copy := folder / f"layout{path}").parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text)
        prepare = f"cp -r layout/* root; (cd root; {nodeadm_layout.SCRIPT})"
        (folder / "profile.toml").write_text('first_boot = "reboot"')
        return start_shared(image=baked_disk(folder, "--profile=profile.toml", prepare=prepare))

    def test_user_data_that_contradicts_us_reaches_a_healthy_kubelet_and_is_named(self, lab):
        lab.wait_for(STEADY_KUBELET, 600)
        assert (reboots(lab), lab.run("systemctl show --value -p NRestarts kubelet")) == (1, "0\n")
        assert lab.run("cat /sys/fs/cgroup/runtime.slice/memory.max") == f"{600 << 20}\n"
        [left_out] = lab.nodetune("status", expect=3)["left_out"]
        assert ("40-nodeadm.conf" in left_out, "enforceNodeAllocatable" in left_out) == (True, True)
        failed = lab.failed_checks("--quick")
        assert (failed["no_setting_was_left_out"], "kubelet_is_healthy" in failed) == (
            left_out,
            False,
        )

    def test_our_settings_come_back_once_the_cause_is_gone(self, lab):
        theirs = {
            "memoryManagerPolicy": "Static",
            "evictionHard": {"memory.available": "100Mi"},
            "reservedMemory": [{"numaNode": 0, "limits": {"memory": "200Mi"}}],
        }
        lab.write({nodeadm.USER_DATA: nodeadm.node_config(kubelet={"config": theirs})})
        # With no static policy, the kubelet also gave that slice every CPU. Nothing takes it back.
        assert "runtime.slice" in lab.failed_checks("--quick")["node_matches_its_plan"]
        ours = "MemoryMax=infinity CPUWeight=10000 AllowedCPUs=0-1"
        lab.run(f"systemctl set-property --runtime runtime.slice {ours}")
        assert restart_kubelet(lab, "nodeadm-run") == ("static", 0)
        lab.wait_for(f"test -e {paths.AGENT_ATTACHED}")
        assert verified(lab)["agent_attached_before_the_kubelet_started"]["status"] == "pass"
        assert lab.probe_pods()["guaranteed_pod_has_exclusive_cores"][0] == "pass"
        lab.remove_pods()

    def test_the_memory_checkpoint_is_moved_aside_only_when_the_memory_shifts(self, lab):
        aside = "/var/lib/kubelet/memory_manager_state.nodetune-old"
        lab.run(f"rm -f {aside}")
        assert restart_kubelet(lab) == ("static", 0)
        lab.run(f"test ! -e {aside} && echo 4 > /proc/sys/vm/nr_hugepages")
        assert restart_kubelet(lab) == ("static", 0)
        assert "Static" in lab.run(f"cat {aside}")

    def test_our_flags_hold_when_provisioning_rewrites_them_as_on_aks(self, lab):
        unit = f"{nodeadm_layout.UNITS}/kubelet.service"
        lab.run(
            "sed -i 's|/etc/eks/kubelet/environment|/etc/default/kubelet|; "
            f"s/NODEADM_KUBELET_ARGS/KUBELET_FLAGS/' {unit}; systemctl daemon-reload"
        )
        for flag in ("--max-pods=30", "--max-pods=40"):
            lab.write({"/etc/default/kubelet": f"{AKS_FLAGS} {flag}\n"})
            assert restart_kubelet(lab) == ("static", 0)
            running = lab.run("cat /proc/`pidof kubelet`/cmdline").split("\0")
            assert {flag, "--reserved-cpus=0-1"} <= set(running)

    def test_the_kubelet_starts_although_our_program_is_missing(self, lab):
        lab.run(f"mv {paths.PROGRAM} /root")
        lab.write({"/etc/default/kubelet": f"{AKS_FLAGS}\n"})
        assert restart_kubelet(lab) == ("none", 1)
        assert "not judged" in lab.run(f"cat {paths.start_error('kubelet.service')}")
        lab.run(f"mv /root/nodetune-node {paths.PROGRAM}")

    def test_an_exit_that_preflight_cannot_foresee_is_named_by_the_kubelets_own_error(self, lab):
        wrapper = (
            '#!/bin/sh\ncase "$*" in *--reserved-cpus*) set -- "$@" --reserved-cpus=0-99 ;; esac\n'
            'exec /usr/bin/kubelet.real "$@"\n'
        )
        lab.run(
            "mv /usr/bin/kubelet /usr/bin/kubelet.real; cat > /usr/bin/kubelet; "
            "chmod +x /usr/bin/kubelet",
            wrapper,
        )
        assert restart_kubelet(lab) == ("none", 2)
        left_out = lab.run(f"cat {paths.left_out('kubelet.service')}")
        assert ("kept exiting" in left_out, "0-99" in left_out) == (True, True), left_out


def test_the_mmdebstrap_hook_bakes_a_root_that_has_no_boot_loader_yet(tmp_path):
    guest = PACKAGE / "lab/guest"
    units = "/usr/lib/systemd/system"
    command = [
        *("mmdebstrap", "--variant=essential", f"--keyring={tools.DEBIAN_KEYRING}"),
        "--include=systemd,python3-minimal,containerd,grub-common",
        f'--customize-hook=mkdir "$1"{units}/kubelet.service.d',
        f"--customize-hook=copy-in {guest}/kubelet.service {units}",
        f"--customize-hook=copy-in {guest}/10-kubeadm.conf {units}/kubelet.service.d",
        *(f"--hook-dir={PIPELINES}/mmdebstrap", Spec.release, tmp_path / "root.tar"),
    ]
    machine = {"NODETUNE_MACHINE": str(Path(__file__).parents[1] / "formats/v1/capture.tar.gz")}
    subprocess.run(command, env=WITH_NODETUNE | machine | {"NODETUNE_VERIFY": "later"}, check=True)
    drop_in = tools.run(
        "tar", "xOf", tmp_path / "root.tar", "./etc/default/grub.d/zzz-nodetune.cfg"
    )
    assert re.search(r"nohz_full=\d", drop_in)
