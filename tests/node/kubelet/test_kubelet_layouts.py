"""Images of k3s, RKE2, Kubespray and kubeadm, judged by what their kubelet would start with."""

import json
from pathlib import Path

import pytest

from nodetune.node.apply import mounted_image
from nodetune.node.apply.local import start_decision
from nodetune.node.apply.reads import reads_for
from nodetune.node.platform import Platform
from tests.stand_ins import layouts
from tests.stand_ins.layouts import HEADER
from tests.stand_ins.node import KUBELET_CONFIG
from tests.stand_ins.starts import Starts

CAPTURE = Path(__file__).parents[2] / "formats/v1/capture.tar.gz"  # GPUs on two NUMA nodes
K3S = "/etc/rancher/k3s/config.yaml"
OURS = "agent/etc/kubelet.conf.d/90-nodetune.conf"


def read(node):
    return Platform(mounted_image.snapshot(reads_for(), root=str(node.root)))


@pytest.fixture
def bake(nodetune, node):
    """Returns the error, after which no file has changed."""

    def run(*options):
        before = node.persistent_files()
        done = nodetune("bake", "--root", node.root, "--json", "--machine", CAPTURE, *options)
        error = json.loads(done.stdout)["hosts"][str(node.root)].get("error")
        assert (done.returncode, node.persistent_files() == before) == (bool(error), bool(error))
        return error

    return run


def test_an_rke2_server_that_never_started_keeps_its_own_static_pods(node, bake):
    layouts.rke2(node)
    assert not bake()
    assert "staticPodPath" not in node.read(f"/var/lib/rancher/rke2/{OURS}")
    settings = read(node).kubelet.settings()
    assert settings["staticPodPath"] == "/var/lib/rancher/rke2/agent/pod-manifests"
    assert settings["cpuManagerPolicy"] == "static"
    assert node.problems() == ""  # at its first boot too, before it has written its defaults


def test_a_drop_in_in_a_later_subfolder_is_refused(node, bake):
    node.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--config-dir=/etc/kubelet.d\n")
    node.write("/etc/kubelet.d/zzz/site.conf", f"{HEADER}cpuManagerPolicy: none\n")
    assert (
        "cpuManagerPolicy is overruled by a later drop-in, /etc/kubelet.d/zzz/site.conf" in bake()
    )


def test_a_policy_option_that_excludes_ours_is_refused(node, bake, tmp_path):
    node.write(KUBELET_CONFIG, 'cpuManagerPolicyOptions: {distribute-cpus-across-numa: "true"}')
    node.write("/usr/bin/kubelet", "\0v1.34.3\0")
    profile = tmp_path / "profile.toml"
    profile.write_text('kubelet.policy_options = ["prefer-align-cpus-by-uncorecache"]')
    error = bake("--profile", profile)
    assert f"distribute-cpus-across-numa (cpuManagerPolicyOptions in {KUBELET_CONFIG})" in error


def test_k3s_is_baked_in_its_data_folder(node, bake):
    layouts.k3s(node)
    node.write(K3S, "data-dir: /data/k3s\n")
    assert not bake()
    assert "static" in node.read(f"/data/k3s/{OURS}")
    assert not node.path("/var/lib/rancher").exists()
    assert read(node).kubelet.settings()["cpuManagerPolicy"] == "static"


def test_a_kubelet_arg_that_overrules_us_is_refused(node, bake):
    layouts.k3s(node)
    node.write(K3S, "kubelet-arg: [cpu-manager-policy=none]\n")
    assert f"its flag --cpu-manager-policy=none, from {K3S}" in bake()


def test_kubespray_is_baked_and_keeps_its_flags(node, bake):
    layouts.kubespray(node)
    flags, text = read(node).kubelet.flags, node.read(layouts.KUBESPRAY_ENV)
    assert flags["runtime-cgroups"] == "/system.slice/containerd.service"
    assert not bake()
    kubelet = read(node).kubelet
    assert kubelet.flags == flags | {"config-dir": "/etc/kubernetes/kubelet.conf.d"}
    wanted = {"cpuManagerPolicy": "static", "staticPodPath": "/etc/kubernetes/manifests"}
    assert wanted.items() | {("kubeReservedCgroup", "")} <= kubelet.settings().items()
    node.rollback()
    assert node.read(layouts.KUBESPRAY_ENV) == text


def spread_gpus(node):
    for numa, cpus in enumerate(["0-1,4-5", "2-3,6-7"]):
        node.write(f"/sys/devices/system/node/node{numa}/cpulist", cpus)
        for name, value in {"class": "0x030200", "vendor": "0x10de", "numa_node": numa}.items():
            node.write(f"/sys/bus/pci/devices/0000:1{numa}:00.0/{name}", f"{value}\n")


def topology_policy(node):
    return node.platform().kubelet.settings().get("topologyManagerPolicy")


def test_a_topology_policy_that_comes_with_the_join_stands(node, nodetune):
    node.path(KUBELET_CONFIG).unlink()
    assert nodetune("bake", "--root", node.root).returncode == 0
    spread_gpus(node)
    node.apply()
    node.write(KUBELET_CONFIG, f"{HEADER}topologyManagerPolicy: single-numa-node\n")
    assert topology_policy(node) == "single-numa-node"
    node.write(KUBELET_CONFIG, HEADER)
    node.apply()
    assert topology_policy(node) == "best-effort"


@pytest.mark.parametrize("path", [KUBELET_CONFIG, "/etc/kubernetes/kubelet.conf.d/10/site.conf"])
@pytest.mark.parametrize("policy", ["single-numa-node", "none"])
def test_our_default_topology_policy_gives_way_to_a_later_choice(node, path, policy):
    spread_gpus(node)
    node.apply()
    assert topology_policy(node) == "best-effort"
    node.write(path, f"{HEADER}topologyManagerPolicy: {policy}\n")
    node.apply()
    assert (topology_policy(node), node.problems()) == (policy, "")


def test_a_topology_policy_that_replaces_the_images_file_at_first_boot_stands(node):
    spread_gpus(node)
    node.apply()
    starts = Starts(node, "/etc/default/kubelet", f"--config={KUBELET_CONFIG}")
    starts.boot()
    assert topology_policy(node) == "best-effort"
    node.write(KUBELET_CONFIG, f"{HEADER}topologyManagerPolicy: single-numa-node\n")
    assert starts.restart()["topologyManagerPolicy"] == "single-numa-node"


@pytest.mark.parametrize("chosen", ["single-numa-node", None])
def test_an_images_own_topology_policy_stands_when_it_plans_at_first_boot(node, nodetune, chosen):
    node.write(KUBELET_CONFIG, HEADER + (f"topologyManagerPolicy: {chosen}\n" if chosen else ""))
    assert nodetune("bake", "--root", node.root).returncode == 0
    spread_gpus(node)
    starts = Starts(node, "/etc/default/kubelet", f"--config={KUBELET_CONFIG}")
    starts.boot()
    settings = starts.restart()
    assert settings["cpuManagerPolicy"] == "static"
    assert settings["topologyManagerPolicy"] == (chosen or "best-effort")


def settings_at_next_start(node):
    now = node.platform()
    node.execute(
        start_decision.decide(now, now.plan, now.flavour.unit, start_decision.Exits()).changes
    )
    return node.platform().kubelet.settings()


def test_a_data_folder_that_is_named_only_at_first_boot_gets_our_drop_in(node):
    layouts.k3s(node)
    node.apply()
    node.write(K3S, "data-dir: /data\n")
    assert settings_at_next_start(node)["cpuManagerPolicy"] == "static"
    assert node.path(f"/data/{OURS}").exists()


def test_our_flag_comes_back_after_kubespray_rewrites_its_file(node):
    layouts.kubespray(node)
    text = node.read(layouts.KUBESPRAY_ENV)
    node.apply()
    node.write(layouts.KUBESPRAY_ENV, text.replace("--config=", "--max-pods=9 --config="))
    settings = settings_at_next_start(node)
    assert (settings["cpuManagerPolicy"], settings["maxPods"]) == ("static", 9)


ENV = "/etc/systemd/system/k3s.service.env"


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        (["--data-dir", "/data/"], {K3S: "data-dir: /lost"}),
        (["-d=/data"], {}),
        ([], {ENV: "K3S_DATA_DIR='/data'"}),
        ([], {"/etc/default/k3s": "K3S_DATA_DIR=/data"}),
        (
            [],
            {
                ENV: "K3S_DATA_DIR=/lost",
                K3S: '\ufeffdata-dir: "/data" # disk\r\n# data-dir: /x\r\n',
            },
        ),
        ([], {K3S: "data-dir: /lost", f"{K3S}.d/50.YML": '{\n\t"data-dir":"/data"}'}),
        ([], {f"{K3S}.d/a.yaml": "data-dir: /data", f"{K3S}.d/b.yaml.bak": "data-dir: /lost"}),
        (
            ["-c", "/etc/k.yaml"],
            {K3S: "data-dir: /lost", "/etc/k.yaml.d/a.yaml": "data-dir: /data"},
        ),
        (["--config=/lost"], {ENV: "K3S_CONFIG_FILE=/etc/k", "/etc/k": "data-dir:\n  /data"}),
    ],
)
def test_the_data_folder_is_found_as_k3s_finds_it(node, arguments, files):
    layouts.k3s(node, *arguments)
    for path, text in {**files, "/data/agent/client-kubelet.key": "key"}.items():
        node.write(path, text)
    node.write("/data/agent/etc/kubelet.conf.d/00-k3s-defaults.conf", f"{HEADER}maxPods: 7")
    assert node.problems() == ""
    found = read(node)
    assert (found.kubelet.drop_in_folder, found.kubelet.settings()["maxPods"]) == (
        "/data/agent/etc/kubelet.conf.d",
        7,
    )
    assert found.snapshot.facts["credentials"] == ["/data/agent/client-kubelet.key"]


def test_rke2s_client_moves_with_its_data_folder(node):
    layouts.rke2(node)
    node.write("/etc/sysconfig/rke2-server", "RKE2_DATA_DIR=/data")
    assert node.platform().flavour.embedded_runtime.ctr == ("/data/bin/ctr",)


@pytest.mark.parametrize("layout", [layouts.k3s, layouts.rke2])
def test_the_sandbox_image_is_read_from_the_embedded_runtimes_own_file(node, layout):
    layout(node)
    node.write(f"/etc/rancher/{layout.__name__}/config.yaml", "data-dir: /data")
    command = node.platform().runtime.print_config_command()
    assert command == ["cat", "/data/agent/etc/containerd/config.toml"]


@pytest.mark.parametrize(
    ("arguments", "config", "cause"),
    [
        ([], "token: &t /data\ndata-dir: *t", f"cannot follow data-dir in {K3S}"),
        ([], "disable-agent: true", "runs no kubelet"),
        ([], "kubelet-arg: [{max-pods: 5}]", f"kubelet-arg in {K3S} should hold text"),
        ([], "kubelet-arg: [--reserved_cpus+=3]", "its flag --reserved-cpus=3"),
        (["--kubelet-arg", "cpu-manager-policy=none"], "", "from /etc/systemd/system/k3s.service"),
        (["--config", "https://example.invalid/k3s"], "", "from a URL"),
    ],
)
def test_what_cannot_work_on_k3s_is_named(node, arguments, config, cause):
    layouts.k3s(node, *arguments)
    node.write(K3S, config)
    assert cause in node.problems()


def test_a_later_kubelet_arg_replaces_the_earlier_unless_it_has_a_plus(node):
    layouts.k3s(node, "--kubelet-arg=pods-per-core=3")
    node.write(K3S, "kubelet-arg: [cpu-manager-policy=none]")
    node.write(f"{K3S}.d/a.yaml", "kubelet-arg: max-pods=7")
    node.write(f"{K3S}.d/b.yaml", "kubelet-arg+: [max-pods-=5, pods-per-core=2]")
    settings = node.platform().kubelet.settings()
    assert (settings["maxPods"], settings["podsPerCore"], node.problems()) == (7, 3, "")


@pytest.mark.parametrize(
    ("arguments", "config"),
    [
        ([], "kubelet-arg: [config=/etc/k/site.conf]"),
        ([], "kubelet-arg:\n- --config-dir\n- /etc/k"),
        (["--kubelet-arg", "config-dir=/etc/k/"], ""),
        (["--kubelet-arg=--config=/etc/k/site.conf"], ""),
    ],
)
def test_files_that_k3s_will_copy_count_before_it_has_copied_them(node, arguments, config):
    layouts.k3s(node, *arguments)
    spread_gpus(node)
    node.write(K3S, config)
    node.write(
        "/etc/k/site.conf", f"{HEADER}cpuManagerPolicy: none\ntopologyManagerPolicy: restricted"
    )
    assert node.problems() == ""
    node.apply()
    settings = node.platform().kubelet.settings()
    assert (settings["cpuManagerPolicy"], topology_policy(node)) == ("static", "restricted")


def test_a_checkpoint_under_k3ss_kubelet_root_is_moved_aside(node):
    layouts.k3s(node)
    node.write(K3S, "kubelet-arg:\n  - 'root-dir=/data/kubelet'")
    node.write("/data/kubelet/cpu_manager_state", '{"policyName": "none"}')
    assert node.problems() == ""
    node.apply()
    assert not node.path("/data/kubelet/cpu_manager_state").exists()


def test_a_unit_that_is_not_enabled_yet_is_taken_if_it_is_the_only_one(node):
    layouts.k3s(node, enabled=False)
    assert (node.platform().flavour.unit, node.problems()) == ("k3s.service", "")


def test_rke2_must_say_which_of_its_units_will_run(node):
    layouts.rke2(node, enabled=False)
    assert "enable its unit" in node.problems()


def test_another_programs_configuration_stays_on_the_node(node):
    layouts.k3s(node)
    node.write(K3S, "kube-apiserver-arg: [encryption-provider-config=/etc/keys.yaml]")
    node.write("/etc/keys.yaml", "secret")
    assert "/etc/keys.yaml" not in node.platform().snapshot.files


def test_k3s_passes_an_outside_runtime_on_to_its_kubelet(node):
    layouts.k3s(node)
    node.write(K3S, "container-runtime-endpoint: unix:///run/other.sock")
    assert node.platform().runtime_endpoint == "unix:///run/other.sock"
    assert "/run/other.sock" in node.problems()
