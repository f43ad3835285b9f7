"""What would make `apply` fail halfway, or cost a container its GPU, is refused beforehand."""

import json
import lzma

import pytest

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.apply import image_tuning
from nodetune.node.apply.mounted_image import snapshot as snapshot_of_image
from nodetune.node.apply.reads import reads_for
from nodetune.node.linux import commands
from nodetune.node.linux.tree import Folder
from nodetune.node.platform import Platform
from nodetune.node.pods.gpu_hook import legacy_gpu_hook
from nodetune.node.snapshots import preflight_facts

MODULES = "/lib/modules/6.12.0"
BRIDGE = f"{MODULES}/kernel/net/bridge/br_netfilter.ko.xz"
HOOK = {"prestart": [{"path": "/usr/bin/nvidia-container-runtime-hook", "args": ["prestart"]}]}


@pytest.fixture
def node(node):
    dependencies = "kernel/net/bridge/br_netfilter.ko.xz: kernel/net/bridge/bridge.ko.xz\n"
    node.write(f"{MODULES}/modules.dep", dependencies + "updates/dkms/nvidia-current.ko.zst:\n")
    node.write(f"{MODULES}/modules.builtin", "kernel/fs/overlayfs/overlay.ko\n")
    return node


def test_a_module_that_the_kernel_lacks_is_refused_on_a_node_and_in_an_image(node):
    node.write("/lib/modules/6.1.0/modules.dep", "updates/dkms/nvidia-peermem.ko:\n")
    kernel = {"modules": ["br-netfilter", "overlay", "nvidia-peermem"]}
    [problem] = node.problems(kernel=kernel).splitlines()
    assert "the module nvidia-peermem cannot be loaded" in problem
    taken = snapshot_of_image(reads_for(node.profile), root=str(node.root))
    assert image_tuning.problems(Platform(taken), node.desired(kernel=kernel)) == [problem]
    node.write("/proc/modules", "nvidia_peermem 16384 0 - Live 0x0\n")
    assert node.problems(kernel=kernel) == ""


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        ("/etc/modprobe.d/cis.conf", "install br_netfilter /bin/false\n", "cis.conf turns it off"),
        ("/proc/cmdline", "ro module_blacklist=nouveau,br_netfilter", "module_blacklist="),
        ("/proc/sys/kernel/modules_disabled", "1\n", "modules_disabled"),
    ],
)
def test_a_module_that_the_node_forbids_is_refused(node, path, text, cause):
    node.write(path, text)
    assert cause in node.problems(kernel={"modules": ["br-netfilter"]})


def test_a_module_that_modprobe_finds_under_another_name_is_not_refused(node):
    node.write("/etc/modprobe.d/nvidia.conf", "install nvidia modprobe -i nvidia-current\n")
    assert node.problems(kernel={"modules": ["nvidia"]}) == ""


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"sysctls": {"vm.swapiness": 1}}, "no sysctl vm.swapiness"),
        ({"sysfs": {"/sys/module/bridge/parameters/x": 1}}, "no /sys/module/bridge/parameters/x"),
    ],
)
def test_a_setting_that_no_module_brings_ends_the_run_with_nothing_written(node, tables, cause):
    before = node.persistent_files()
    with pytest.raises(NodetuneError, match=cause):
        node.apply(kernel={"modules": ["br_netfilter"], **tables})
    assert node.commands == ["modprobe br_netfilter"]
    assert (node.persistent_files(), node.path(paths.LEDGER).exists()) == (before, False)


def test_a_sysctl_whose_name_no_module_holds_is_refused_before_any_is_loaded(node, monkeypatch):
    node.write(BRIDGE, "")
    node.path(BRIDGE).write_bytes(lzma.compress(b"\x7fELF\xff\0bridge-nf-call-iptables\0"))
    real = commands.run

    def run_with_a_stand_in_for_modprobe(command, timeout_s):
        if command[:2] == ["modprobe", "--show-depends"]:
            return f"insmod {node.path(BRIDGE)} \n"
        return real(command, timeout_s)

    monkeypatch.setattr(commands, "run", run_with_a_stand_in_for_modprobe)
    names = ["net.bridge.bridge-nf-call-iptables", "net.bridge.bridge-nf-call-iptable"]
    kernel = {"modules": ["br_netfilter"], "sysctls": dict.fromkeys(names, 1)}
    reads, taken = reads_for(node.desired(kernel=kernel).plan.profile), node.platform().snapshot
    node.facts["sysctls_in_no_module"] = preflight_facts.sysctls_in_no_module(reads, taken)
    [problem] = node.problems(kernel=kernel).splitlines()
    assert f"no sysctl {names[1]} that" in problem


def test_a_setting_that_cannot_be_written_is_refused(node):
    files = ["/proc/sys/fs/file-nr", "/sys/kernel/mm/ksm/full_scans"]
    for path in files:
        node.write(path, "0\n")
        node.path(path).chmod(0o444)
    kernel = {"sysctls": {"fs.file-nr": 1, "vm.stat_interval": "ten"}, "sysfs": {files[1]: 1}}
    reads = reads_for(node.desired(kernel=kernel).plan.profile)
    found = preflight_facts.read_only_settings(Folder(str(node.root)), reads)
    node.facts["read_only_settings"] = found
    problems = node.problems(kernel=kernel)
    for cause in ("file-nr is read-only", "full_scans is read-only", "interval takes numbers"):
        assert cause in problems


def test_a_file_that_cannot_be_written_is_refused(node):
    node.facts["free_bytes"] = {"/etc": 100, "/usr/local/bin": None, "/var/lib": 1 << 30}
    node.path(f"{paths.UNIT_FOLDER}/{paths.AGENT_UNIT}").symlink_to("/dev/null")
    problems = node.problems()
    for cause in (
        "/etc is full",
        "/usr/local/bin is read-only",
        "agent.service leads to /dev/null",
    ):
        assert cause in problems


def test_more_irqs_than_housekeeping_has_vectors_for_are_refused(node):
    node.write("/proc/interrupts", "".join(f"{n}: 0 PCI-MSI eth-{n}\n" for n in range(24, 474)))
    problem = node.problems(cpus={"housekeeping_cores": 1})
    assert "450 IRQs need the vectors of 3 CPUs" in problem
    assert "cpus.housekeeping_cores = 2" in problem
    assert node.problems() == ""


def run_gpu_container(node, devices=(), hooks=HOOK, visible="GPU-0"):
    uid = node.run_pod(gpu=True)
    names = {"sandbox-namespace": "ml", "sandbox-name": "trainer", "container-name": "main"}
    spec = {
        "process": {"env": [f"NVIDIA_VISIBLE_DEVICES={visible}"]},
        "hooks": hooks,
        "linux": {
            "cgroupsPath": f"{node.pod_cgroup(uid).rpartition('/')[2]}:cri-containerd:1",
            "devices": [{"path": path} for path in devices],
        },
        "annotations": {f"io.kubernetes.cri.{key}": name for key, name in names.items()},
    }
    node.write(
        "/run/containerd/io.containerd.runtime.v2.task/k8s.io/1/config.json", json.dumps(spec)
    )
    node.facts["legacy_gpu_hook"] = legacy_gpu_hook(Folder(str(node.root)))


def test_the_static_policy_is_refused_where_the_legacy_hook_gives_gpus(node):
    run_gpu_container(node)
    problem = node.problems()
    assert "ml/trainer/main got GPUs from NVIDIA's legacy hook" in problem
    assert "PASS_DEVICE_SPECS=true" in problem
    assert node.problems(cpus={"partition": False}) == ""


@pytest.mark.parametrize(
    "container",
    [{"devices": ["/dev/nvidiactl"]}, {"devices": ["/dev/kmsg"]}, {"visible": "void"}],
    ids=["device specs or CDI", "privileged", "another vendor's device"],
)
def test_a_container_that_an_update_cannot_harm_is_no_obstacle(node, container):
    node.add_gpu()
    run_gpu_container(node, **container)
    assert node.problems() == ""


def test_a_node_whose_policy_is_already_static_can_be_upgraded(node):
    node.apply()
    run_gpu_container(node)
    assert node.problems() == ""
