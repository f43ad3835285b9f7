"""How a node judges its trial boot, with stand-ins for its programs, its API server and its clock.

tests/lab/test_trial_boot.py has a real kernel, GRUB and containerd.
"""

import contextlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.apply.local import confirm
from nodetune.node.boot.grub_files import CONFIG as GRUB_CONFIG
from nodetune.node.knobs.boot import trial_boot
from nodetune.node.linux import cmdline, commands
from nodetune.node.linux.tree import Folder
from tests.stand_ins import boot_layouts as layouts
from tests.stand_ins import network

CUSTOM, COUNTER = "/boot/grub/custom.cfg", "/boot/grub/nodetune.env"
REBOOT = "systemctl --no-block reboot"
KEEP_TRYING = "systemctl start --no-block nodetune-trial.service"
KUBECONFIG = "/etc/kubernetes/kubelet.conf"
NO_NAMESPACE = "runc create failed: unable to start container process: no space left on device"
CONTAINERD_CONFIG = """
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.k8s.io/pause:3.10"
[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "nvidia"
snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia.options]
BinaryName = "/opt/nvidia-container-runtime"
"""


class StandInMachine:
    """A stand-in node in its trial boot, and what its programs answer."""

    def __init__(self, node):
        self.node, self.seconds = node, 0.0
        self.container_error = self.kubelet_failure = None
        self.images = "registry.k8s.io/pause:3.10\n"
        self.states, self.jobs = {}, {}
        self.on_sleep = lambda: None

    def boot(self):
        """Into the new arguments, as GRUB does."""
        node = self.node
        node.apply()
        node.checkpoint("static", "0-7")
        line = node.read(GRUB_CONFIG).split("/vmlinuz-6.12.0")[1].splitlines()[0]
        node.write("/proc/cmdline", line.replace(cmdline.TRIAL_VARIABLE, cmdline.TRIAL_WORDS))
        node.write(COUNTER, node.read(COUNTER).replace("tries=4", "tries=3"))
        node.commands.clear()

    def join(self, server):
        self.node.write(
            "/var/lib/kubelet/kubeadm-flags.env", f"KUBELET_KUBEADM_ARGS=--kubeconfig={KUBECONFIG}"
        )
        self.node.write(KUBECONFIG, f"clusters: [{{name: c, cluster: {{server: '{server}'}}}}]")

    def confirm(self, command=confirm.confirm):
        """Returns the error, if there is one."""
        try:
            command()
        except NodetuneError as error:
            return str(error)
        return None

    @property
    def outcome(self):
        if REBOOT in self.node.commands:
            return "falls back"
        return "on trial" if self.node.path(CUSTOM).exists() else "kept"

    def started(self):
        return [line for line in self.node.commands if " run --rm " in line]

    def sleep(self, seconds):
        self.seconds += max(seconds, 45)  # fewer looks, for a quick test
        assert self.seconds < 100_000, "it waits for ever"
        self.on_sleep()

    def run(self, command, timeout_s=0):
        self.node.commands.append(" ".join(command))
        if "--property=ActiveState" in command:
            return self.states.get(command[-1], "active")
        if "--property=Job" in command:
            return self.jobs.get(command[-1], "")
        if "run" in command and self.container_error:
            raise NodetuneError(self.container_error)
        return self.images if "images" in command else CONTAINERD_CONFIG * ("dump" in command)


@pytest.fixture
def machine(node, monkeypatch):
    machine = StandInMachine(node)
    node.write("/etc/default/grub", node.read("/etc/default/grub") + "NODETUNE_TRIAL_BOOTS=4\n")
    node.write("/usr/bin/ctr", "#!/bin/sh\n")
    node.path("/usr/bin/ctr").chmod(0o755)
    network.connect(node, "ens3", "ens4")
    monkeypatch.setenv("PATH", str(node.path("/usr/bin")), prepend=":")
    monkeypatch.setattr(paths, "LOCK", str(node.path(paths.LOCK)))
    node.path(paths.LOCK).parent.mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(confirm, "read_this_node", node.platform)
    monkeypatch.setattr(confirm, "Executor", lambda root: node.executor())
    monkeypatch.setattr(confirm, "Folder", lambda root: Folder(str(node.root)), raising=False)
    monkeypatch.setattr(confirm, "_wait_until_healthy", lambda kubelet: machine.kubelet_failure)
    monkeypatch.setattr(commands, "run", machine.run)
    monkeypatch.setattr(time, "monotonic", lambda: machine.seconds)
    monkeypatch.setattr(time, "sleep", machine.sleep)
    return machine


class Refuses(BaseHTTPRequestHandler):
    """As an API server that takes no anonymous request."""

    def do_GET(self):
        self.send_error(self.server.status)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def api_server():
    with HTTPServer(("127.0.0.1", 0), Refuses) as server:
        server.status, server.url = 401, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def absent_server():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        yield f"https://127.0.0.1:{not_listening.getsockname()[1]}"


def run_container(node, uid, namespaces):
    for kind in ("sandbox", "container"):
        spec = {
            "annotations": {"io.kubernetes.cri.container-type": kind},
            "linux": {
                "cgroupsPath": f"{node.pod_cgroup(uid).rpartition('/')[2]}:cri-containerd:{kind}",
                "namespaces": [{"type": name} for name in namespaces],
            },
        }
        bundle = f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{kind}"
        node.write(f"{bundle}/config.json", json.dumps(spec))


def test_a_useful_node_keeps_its_arguments_after_starting_a_container(machine, api_server):
    machine.join(api_server.url)
    machine.boot()
    assert (machine.confirm(), machine.outcome) == (None, "kept")
    (started,) = machine.started()
    assert "--snapshotter=native --runc-binary=/opt/nvidia-container-runtime" in started
    assert " registry.k8s.io/pause:3.10 nodetune-trial " in started
    assert not machine.node.path(trial_boot.BASELINE).exists()


def test_a_node_without_the_sandbox_image_pulls_none(machine):
    machine.images = ""
    machine.boot()
    assert (machine.confirm(), machine.outcome) == (None, "kept")
    assert " --rootfs " in machine.started()[0]


@pytest.mark.parametrize("joined", [True, False])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda node: network.connect(node), "the interface ens3"),
        (lambda node: network.connect(node, "ens3"), "the interface ens4"),
        (lambda node: network.connect(node, "ens3", "ens4", gateway=False), "IPv4 default route"),
        (lambda node: node.write("/sys/class/net/ens3/operstate", "down\n"), "the interface ens3"),
    ],
)
def test_a_node_that_lost_its_network_falls_back(machine, absent_server, joined, damage, cause):
    if joined:
        machine.join(absent_server)
    machine.boot()
    damage(machine.node)
    error = machine.confirm()
    assert machine.outcome == "falls back"
    assert cause in error


def test_an_interface_that_works_under_another_name_is_not_lost(machine):
    machine.boot()
    network.connect(machine.node, "eth0", "eth1")
    assert (machine.confirm(), machine.outcome) == (None, "kept")


def test_a_network_that_is_slow_to_come_is_waited_for(machine):
    machine.boot()
    network.connect(machine.node)
    machine.on_sleep = lambda: machine.seconds > 60 and network.connect(machine.node, "a", "b")
    assert (machine.confirm(), machine.outcome) == (None, "kept")


def test_a_runtime_that_starts_no_container_falls_back_at_once_and_says_why(machine):
    machine.boot()
    machine.container_error = NO_NAMESPACE
    machine.confirm()
    assert machine.outcome == "falls back"
    assert "nodetune_tries=0" in machine.node.read(COUNTER)
    machine.node.write("/proc/cmdline", f"{cmdline.FALLBACK_MARKER} ro quiet")
    assert NO_NAMESPACE in trial_boot.why_it_fell_back(machine.node.platform())


def test_a_rollback_after_that_leaves_nothing(machine):
    before = machine.node.persistent_files()
    machine.boot()
    machine.container_error = NO_NAMESPACE
    machine.confirm()
    machine.node.rollback()
    assert machine.node.persistent_files() == before
    assert not machine.node.path("/var/lib/nodetune").exists()


def test_systemd_boot_is_left_no_try_either(node):
    layouts.systemd_boot(node)
    node.write("/etc/default/grub", "NODETUNE_TRIAL_BOOTS=4\n")
    node.apply()
    entry = "/efi/loader/entries/nodetune.trial-new+{}.conf"
    node.path(entry.format(4)).rename(node.path(entry.format("3-1")))
    node.execute(trial_boot.give_up(node.platform(), "a cause"))
    assert list(node.root.glob("efi/loader/entries/*-new*")) == [node.path(entry.format("0-1"))]


@pytest.mark.parametrize(
    ("namespaces", "outcome"), [(["mount"], "falls back"), (["mount", "pid", "network"], "kept")]
)
def test_only_a_pod_with_its_own_namespaces_speaks_for_the_runtime(machine, namespaces, outcome):
    machine.boot()
    machine.container_error = NO_NAMESPACE
    run_container(machine.node, "0a" * 16, namespaces)
    machine.confirm()
    assert machine.outcome == outcome


def test_a_runtime_that_an_argument_masked_falls_back(machine):
    machine.boot()
    machine.node.path("/usr/lib/systemd/system/containerd.service").unlink()
    machine.states["containerd.service"] = "inactive"
    assert "containerd.service" in machine.confirm()
    assert machine.outcome == "falls back"


def test_a_runtime_whose_turn_to_start_has_not_come_is_waited_for(machine):
    machine.boot()
    machine.container_error = "no such socket"
    machine.states["containerd.service"], machine.jobs["containerd.service"] = "inactive", "81"
    machine.confirm()
    assert machine.outcome == "on trial"


def test_an_unhealthy_kubelet_falls_back_while_its_api_server_answers(machine, api_server):
    machine.join(api_server.url)
    machine.boot()
    machine.kubelet_failure = "it keeps exiting"
    assert "it keeps exiting" in machine.confirm()
    assert machine.outcome == "falls back"


@pytest.mark.parametrize("kubelet_failure", [None, "it keeps exiting"])
def test_an_absent_api_server_reboots_nothing_and_ends_nothing(
    machine, absent_server, kubelet_failure
):
    machine.join(absent_server)
    machine.boot()
    machine.kubelet_failure = kubelet_failure
    machine.confirm()
    assert machine.outcome == "on trial"
    assert KEEP_TRYING in machine.node.commands


def test_the_trial_ends_when_the_api_server_is_back(machine, api_server):
    machine.join(api_server.url)
    machine.boot()
    api_server.status = 503

    def recover():
        api_server.status = 403 if machine.seconds > 300 else 503

    machine.on_sleep = recover
    assert (machine.confirm(confirm.watch_trial), machine.outcome) == (None, "kept")
    assert machine.seconds > 300
    assert len(machine.started()) == 1


def test_a_node_with_work_neither_reboots_nor_drops_its_fallback(machine):
    machine.boot()
    network.connect(machine.node)
    machine.node.run_pod()
    machine.confirm()
    assert machine.outcome == "on trial"
    assert "nodetune_tries=3" in machine.node.read(COUNTER)


@pytest.mark.parametrize(("interfaces", "outcome"), [(["ens3"], "kept"), ([], "falls back")])
def test_a_trial_that_an_earlier_release_set_up_is_judged(machine, interfaces, outcome):
    machine.boot()
    ledger = json.loads(machine.node.read(paths.LEDGER))
    ledger["entries"].pop("/var/lib/nodetune/trial.json", None)
    machine.node.write(paths.LEDGER, json.dumps(ledger))
    with contextlib.suppress(FileNotFoundError):
        machine.node.path("/var/lib/nodetune/trial.json").unlink()
    network.connect(machine.node, *interfaces)
    machine.confirm()
    assert machine.outcome == outcome


def test_apply_leaves_the_verdict_to_the_node(machine):
    machine.boot()
    machine.node.apply()
    assert machine.outcome == "on trial"
    assert f"{paths.PROGRAM} end-trial" in machine.node.commands
    network.connect(machine.node)
    assert "the interface ens3" in machine.confirm(confirm.end_trial)
    assert machine.outcome == "on trial"


def test_other_arguments_on_an_unproven_boot_keep_the_proven_fallback(machine):
    machine.boot()
    node = machine.node
    fallback = node.read(CUSTOM).partition("--id nodetune-fallback")[2]
    network.connect(node)
    for _ in range(2):
        node.apply(kernel={"args": ["iommu=pt"]})
        assert node.read(CUSTOM).partition("--id nodetune-fallback")[2] == fallback
        assert "ens4" in node.read(trial_boot.BASELINE)
