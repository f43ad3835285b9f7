"""Settings on which the kubelet would exit, or which would overrule ours."""

import pytest

from tests.stand_ins.layouts import HEADER
from tests.stand_ins.node import KUBELET_CONFIG

FOLDER = "/etc/kubernetes/kubelet.conf.d"
FLAGS = "/var/lib/kubelet/kubeadm-flags.env"
ALPHA = "featureGates: {CPUManagerPolicyAlphaOptions: true}\n"
STATIC_MEMORY = {
    "memoryManagerPolicy": "Static",
    "reservedMemory": [{"numaNode": 0, "limits": {"memory": "1124Mi"}}],
}


def options(**named):
    pairs = ", ".join(f"{name.replace('_', '-')}: {value}" for name, value in named.items())
    return f"cpuManagerPolicyOptions: {{{pairs}}}\n"


@pytest.mark.parametrize(
    ("config", "ours", "cause"),
    [
        (
            ALPHA + options(distribute_cpus_across_cores="'1'"),
            {"policy_options": ["full-pcpus-only"]},
            "refuses full-pcpus-only",
        ),
        (
            ALPHA + options(align_by_socket="'true'"),
            {"topology_policy": "single-numa-node"},
            "refuses align-by-socket",
        ),
        (
            options(align_by_socket="'false'"),
            {},
            "turn on the feature gate CPUManagerPolicyAlphaOptions",
        ),
        (options(full_pcpus="'true'"), {}, "has no policy option full-pcpus"),
        (options(full_pcpus_only="true"), {}, 'must be "true" or "false"'),
        (
            "featureGates: {AllBeta: false}",
            {"policy_options": ["strict-cpu-reservation"]},
            "AllBeta is off",
        ),
        (
            "topologyManagerPolicyOptions: {max-allowable-numa-nodes: '4'}",
            {"topology_policy": "restricted"},
            "from 8 up",
        ),
        ("enforceNodeAllocatable: [system-reserved-compressible]", {}, "take system-reserved out"),
        ("cpuManagerPolicyOptions: [full-pcpus-only]", {}, "is not a table"),
        ("cgroupsPerQOS: false", {}, "cgroupsPerQOS is unsupported"),
        ("imageGCLowThresholdPercent: 70", {"config": {"imageGCHighThresholdPercent": 60}}, "70"),
        (
            "serializeImagePulls: true",
            {"config": {"maxParallelImagePulls": 4}},
            "refuses maxParallel",
        ),
        (
            "memoryManagerPolicy: Static\nreservedMemory: [{numaNode: 0, limits: {memory: 100Mi}}]",
            {"config": {"kubeReserved": {"memory": "1Gi"}}},
            "needs 1124Mi",
        ),
    ],
)
def test_a_clash_with_the_nodes_own_settings_is_refused_with_its_file(node, config, ours, cause):
    node.write(KUBELET_CONFIG, HEADER + config)
    found = node.problems(kubelet=ours)
    assert cause in found
    assert KUBELET_CONFIG in found


@pytest.mark.parametrize(
    ("config", "ours"),
    [
        (
            options(distribute_cpus_across_numa="'false'"),
            {"policy_options": ["prefer-align-cpus-by-uncorecache"]},
        ),
        (options(distribute_cpus_across_numa="'true'"), {"policy_options": ["full-pcpus-only"]}),
        (
            "featureGates: {CPUManagerPolicyBetaOptions: false}",
            {"policy_options": ["full-pcpus-only"]},
        ),
        ("kubeReserved: {memory: 1Gi}", {"config": STATIC_MEMORY}),
        ("topologyManagerPolicyOptions: {unheard-of: 'true'}", {}),
        ("maxPods: 5\n---\n", {}),
    ],
)
def test_what_the_kubelet_accepts_is_not_refused(node, config, ours):
    node.write(KUBELET_CONFIG, HEADER + config)
    assert node.problems(kubelet=ours) == ""


def test_an_alpha_option_needs_its_gate_which_a_flag_may_give(node):
    node.facts["kubelet_version"] = "Kubernetes v1.32.1"
    ours = {"policy_options": ["strict-cpu-reservation"]}
    assert "upgrade to 1.33, or turn on" in node.problems(kubelet=ours)
    node.write(FLAGS, "KUBELET_KUBEADM_ARGS=--feature-gates AllAlpha=true --feature-gates=A=false")
    assert node.problems(kubelet=ours) == ""


def test_a_topology_policy_is_refused_above_the_kubelets_limit_of_numa_nodes(node):
    for number in range(2, 10):
        node.write(f"/sys/devices/system/node/node{number}/cpulist", "\n")
    ours = {"topology_policy": "restricted"}
    assert "10 NUMA nodes" in node.problems(kubelet=ours)
    node.write(KUBELET_CONFIG, "topologyManagerPolicyOptions: {max-allowable-numa-nodes: '16'}")
    assert node.problems(kubelet=ours) == ""


@pytest.mark.parametrize(
    ("name", "text", "overrules"),
    [
        ("90/a.conf", "cpuManagerPolicy: none", False),
        ("90-nodetune/a.conf", "cpuManagerPolicy: none", False),
        ("91/a/.b.conf", "cpuManagerPolicy: none", True),
        ("99.conf", "cpuManagerPolicy: null", True),
        ("99.conf.bak", "cpuManagerPolicy: none", False),
        ("10.conf", "reservedSystemCpus: '7'", True),
    ],
)
def test_drop_ins_apply_in_the_order_of_the_kubelets_walk(node, name, text, overrules):
    node.write(f"{FOLDER}/{name}", HEADER + text)
    found = node.problems()
    assert (bool(found), f"{FOLDER}/{name}" in found) == (overrules, overrules)


def test_links_to_folders_are_not_followed(node):
    node.write("/etc/site/a.conf", f"{HEADER}cpuManagerPolicy: none")
    node.path(FOLDER).mkdir(parents=True)
    node.path(f"{FOLDER}/zzz").symlink_to("/etc/site")
    assert node.problems() == ""
    node.write("/etc/default/kubelet", f"KUBELET_EXTRA_ARGS=--config-dir={FOLDER}/zzz")
    assert "zzz is a symbolic link" in node.problems()


def test_a_stray_file_in_the_folder_that_we_would_turn_on_is_refused(node):
    node.write(f"{FOLDER}/notes.conf", "maxPods: 5\n")
    assert f"{FOLDER}/notes.conf, which lacks its apiVersion" in node.problems()


def test_a_later_environment_file_that_would_drop_our_flag_is_named(node):
    node.write("/etc/systemd/system/service.d/z.conf", "[Service]\nEnvironmentFile=/etc/site.env")
    node.write("/etc/site.env", "KUBELET_EXTRA_ARGS=\n")
    assert "/etc/site.env" in node.problems()


def test_a_map_flag_replaces_the_files_table_and_its_repeats_add_up(node):
    node.write(KUBELET_CONFIG, "kubeReserved: {pid: '9'}\nfeatureGates: {A: true, B: true}")
    flags = "--kube-reserved=cpu=1 --kube_reserved memory=1Gi --feature-gates=B=false"
    node.write(FLAGS, f"KUBELET_KUBEADM_ARGS={flags} --enforce-node-allocatable=pods,none")
    assert node.platform().kubelet.settings() == {
        "kubeReserved": {"cpu": "1", "memory": "1Gi"},
        "featureGates": {"A": True, "B": False},
        "enforceNodeAllocatable": ["pods", "none"],
    }


@pytest.mark.parametrize("socket", ["dra.cpu-reg.sock", "dra.cpu-5f7c9d8b-reg.sock"])
def test_the_static_policy_is_refused_beside_the_dra_cpu_driver(node, socket):
    node.write("/var/lib/kubelet/plugins_registry/gpu.nvidia.com-reg.sock", "")
    assert node.problems() == ""
    node.write(f"/var/lib/kubelet/plugins_registry/{socket}", "")
    assert "the DRA driver dra.cpu" in node.problems()
    assert node.problems(cpus={"partition": False}) == ""
