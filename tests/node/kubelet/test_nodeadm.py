"""EKS nodes, with a stand-in for nodeadm that follows its source."""

import base64
import gzip
import json
import shutil
import tomllib

import pytest

from nodetune.model import paths
from nodetune.node.apply import image_tuning
from tests.node.kubelet.test_kubelet_layouts import read, spread_gpus
from tests.stand_ins import nodeadm
from tests.stand_ins.node import CHECKPOINT, KUBELET_CONFIG
from tests.stand_ins.nodeadm import node_config
from tests.stand_ins.starts import Starts

UNITS = "/usr/lib/systemd/system"
FOLDER = "/etc/eks/nodeadm.d"
CONTAINERD_CONFIG = "/etc/containerd/config.toml"
NRI = "io.containerd.nri.v1.nri"
ENFORCED = {"config": {"enforceNodeAllocatable": ["pods", "kube-reserved"]}}
RELEASES = {
    "today's": (nodeadm.CONFIG_PASS, nodeadm.RUN_PASS),
    "older": (nodeadm.OLD_CONFIG_PASS, nodeadm.OLD_RUN_PASS),
}


def mime(part):
    return (
        'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="//"\n\n'
        "--//\nContent-Type: text/x-shellscript\n\n#!/bin/sh\n"
        f"--//\nContent-Type: application/node.eks.aws\n\n{part}\n--//--\n"
    )


class Eks(Starts):
    def __init__(self, node, passes=RELEASES["today's"]):
        super().__init__(node, nodeadm.ENVIRONMENT)
        self.passes = passes
        shutil.rmtree(node.path(f"{UNITS}/kubelet.service.d"))
        node.write(
            f"{UNITS}/kubelet.service",
            f"[Service]\nSlice=runtime.slice\nEnvironmentFile={nodeadm.ENVIRONMENT}\n"
            "ExecStart=/usr/bin/kubelet $NODEADM_KUBELET_ARGS\n",
        )
        for name, arguments in zip(("config", "run"), passes, strict=True):
            unit = f"[Service]\nExecStart=/usr/bin/nodeadm {arguments}\n"
            node.write(f"{UNITS}/nodeadm-{name}.service", unit)
        node.write(nodeadm.KUBELET_DEFAULTS, node.read(KUBELET_CONFIG))
        node.write(nodeadm.CONTAINERD_TEMPLATE, node.read(CONTAINERD_CONFIG))
        node.path(FOLDER).mkdir(parents=True)
        node.path(CHECKPOINT).unlink()

    def launch(self, script=lambda: None, **user_data):
        self.node.write(nodeadm.USER_DATA, mime(node_config(**user_data)))
        program = nodeadm.Nodeadm(self.node.root, self.restart)
        self.node.path("/run/eks/nodeadm/config.json").unlink(missing_ok=True)
        program.main(self.passes[0].split())
        cache = {path: path.read_text() for path in self.node.path("/run/eks").glob("*/*")}
        self.boot()
        for path, text in cache.items():
            path.write_text(text)
        script()
        program.main(self.passes[1].split())
        assert self.running, "the kubelet does not start"
        return self.running

    def containerd(self):
        return tomllib.loads(self.node.read(CONTAINERD_CONFIG))


@pytest.fixture
def eks(node):
    return Eks(node)


@pytest.fixture(params=RELEASES)
def baked(node, request):
    eks = Eks(node, RELEASES[request.param])
    assert node.problems() == ""
    node.apply()
    return eks


def test_user_data_that_enforces_a_reserved_cgroup_starts_without_us_until_it_goes(baked):
    settings = baked.launch(kubelet=ENFORCED)
    assert (settings["kubeReservedCgroup"], baked.tries) == ("/runtime", 1)
    assert "kube-reserved" in settings["enforceNodeAllocatable"]
    assert "enforceNodeAllocatable" in baked.left_out()
    assert "40-nodeadm.conf" in baked.left_out()
    settings = baked.launch(kubelet={"config": {"maxPods": 30}})
    assert (settings["cpuManagerPolicy"], baked.left_out()) == ("static", "")


@pytest.mark.parametrize("late", [False, True], ids=["one pass", "a late NodeConfig"])
def test_the_users_keys_hold_beside_ours(node, baked, late):
    settings = baked.launch(
        lambda: (
            late and node.write(f"{FOLDER}/late.yaml", node_config(kubelet={"flags": ["--v=3"]}))
        ),
        kubelet={"config": {"podPidsLimit": 99}, "flags": ["--max-pods=30"]},
        containerd={"config": "oom_score = -9"},
    )
    assert settings.items() >= {"podPidsLimit": 99, "maxPods": "30"}.items()
    assert (settings["cpuManagerPolicy"], baked.left_out()) == ("static", "")
    config = baked.containerd()
    assert (config["oom_score"], config["plugins"][NRI]) == (-9, {"disable": False})


def test_a_scripts_edits_between_the_passes_hold(node, baked):
    def script():
        config = json.loads(node.read(nodeadm.KUBELET_CONFIG))
        node.write(nodeadm.KUBELET_CONFIG, json.dumps(config | {"maxPods": 30}))
        node.write(CONTAINERD_CONFIG, f"oom_score = -9\n{node.read(CONTAINERD_CONFIG)}")

    settings = baked.launch(script)
    assert (settings["maxPods"], settings["cpuManagerPolicy"]) == (30, "static")
    assert baked.containerd()["oom_score"] == -9


@pytest.mark.parametrize("theirs", [{"cpuManagerPolicy": "none"}, {"reservedSystemCPUs": "7"}])
def test_a_key_of_ours_that_the_user_sets_is_the_users(baked, theirs):
    cleared = {"kubeReservedCgroup": "", "systemReservedCgroup": ""}
    assert baked.launch(kubelet={"config": theirs | cleared}).items() >= theirs.items()
    assert f"40-nodeadm.conf sets {next(iter(theirs))}" in baked.left_out()


def test_a_user_who_asks_for_what_we_do_is_no_contradiction(baked):
    baked.launch(kubelet={"config": {"cpuManagerPolicy": "static", "reservedSystemCPUs": "4,0"}})
    assert baked.left_out() == ""


def test_user_data_that_turns_nri_off_holds(node, eks):
    node.apply()
    settings = eks.launch(containerd={"config": f'[plugins."{NRI}"]\ndisable = true'})
    assert (eks.containerd()["plugins"][NRI], settings["cpuManagerPolicy"]) == (
        {"disable": True},
        "static",
    )
    assert "containerd.service started without NRI" in eks.left_out()


ENFORCING = node_config(kubelet=ENFORCED)
AS_YAML = (
    "---\napiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  kubelet:\n    config:\n"
    "      enforceNodeAllocatable: [pods, kube-reserved]\n"
)


@pytest.mark.parametrize(
    ("name", "text", "key"),
    [
        ("a.yaml", AS_YAML, "enforceNodeAllocatable"),
        ("a.YML", "\ufeff" + AS_YAML.replace("\n", "\r\n"), "enforceNodeAllocatable"),
        ("a.json", ENFORCING.replace(" ", "\t"), "enforceNodeAllocatable"),
        ("a.yaml", mime(AS_YAML), "enforceNodeAllocatable"),
        (
            "a.yaml",
            mime(base64.encodebytes(gzip.compress(ENFORCING.encode(), mtime=0)).decode()),
            "enforceNodeAllocatable",
        ),
        ("a.yaml", node_config(kubelet={"flags": ["--cpu-manager-policy=none"]}), "cpu-manager"),
        ("z.yaml", node_config(kubelet={"config": {"cpuManagerPolicy": "none"}}), "cpuManagerP"),
        ("a.yaml", node_config(containerd={"config": f'disabled_plugins=["{NRI}"]'}), "disabled_"),
        ("a.yaml", node_config(containerd={"config": "["}), "not valid TOML"),
        ("a.yaml", "spec: {kubelet: {flags: 3}}", "not a valid NodeConfig"),
        ("a.yaml", "spec: [", "not a valid NodeConfig"),
    ],
    ids=range(11),
)
def test_a_node_config_that_contradicts_us_is_refused_by_file_and_key(node, eks, name, text, key):
    node.write(f"{FOLDER}/0.yaml", node_config(kubelet={"config": {"maxPods": 30}}))
    node.write(f"{FOLDER}/{name}", text)
    [problem] = node.problems().splitlines()
    assert (f"{FOLDER}/{name}" in problem, key in problem) == (True, True), problem


def test_a_node_config_counts_only_where_nodeadm_lets_it(node, eks):
    for ignored in ("a.yaml.bak", "below/a.yaml"):
        node.write(f"{FOLDER}/{ignored}", ENFORCING)
    assert node.problems() == ""
    node.write(f"{FOLDER}/a.yaml", ENFORCING)
    pods_only = {"config": {"enforceNodeAllocatable": ["pods"]}}
    node.write(f"{FOLDER}/b.yaml", node_config(kubelet=pods_only))
    assert node.problems() == ""


def test_the_sources_are_those_that_nodeadms_units_name(node):
    Eks(node, RELEASES["older"])
    node.write(f"{FOLDER}/a.yaml", ENFORCING)
    assert node.problems() == ""
    node.write("/opt/site.conf", ENFORCING)
    command = "ExecStart=\nExecStart=/usr/bin/nodeadm init -c file:///opt/site.conf"
    node.write(f"{paths.UNIT_FOLDER}/nodeadm-run.service.d/site.conf", f"[Service]\n{command}\n")
    assert "with /opt/site.conf, " in node.problems()


def test_a_source_may_stand_in_a_list_with_commas(node, eks):
    node.write("/opt/site.conf", ENFORCING)
    command = "ExecStart=nodeadm init -c imds://user-data,file:///opt/site.conf,file:///opt/other"
    node.write(f"{UNITS}/nodeadm-run.service", f"[Service]\n{command}\n")
    assert "with /opt/site.conf, " in node.problems()


def test_an_images_node_config_counts_though_no_unit_names_its_folder(node):
    Eks(node, RELEASES["older"])
    node.write(f"{FOLDER}/a.yaml", ENFORCING)
    [problem] = image_tuning.problems(read(node), node.desired())
    assert problem.startswith(f"with {FOLDER}/a.yaml, ")


def test_a_topology_policy_in_user_data_stands(node, eks):
    spread_gpus(node)
    node.apply()
    assert eks.launch()["topologyManagerPolicy"] == "best-effort"
    settings = eks.launch(kubelet={"config": {"topologyManagerPolicy": "single-numa-node"}})
    assert (settings["topologyManagerPolicy"], eks.left_out()) == ("single-numa-node", "")
