"""Kubelets and runtimes that others lay out, on files."""

import shutil

import pytest

from nodetune.model import paths
from tests.stand_ins.node import CHECKPOINT, KUBELET_CONFIG

UNITS = "/usr/lib/systemd/system"
AGENT = f"{paths.UNIT_FOLDER}/{paths.AGENT_UNIT}"


def kubelet_unit(node, *lines):
    shutil.rmtree(node.path(f"{UNITS}/kubelet.service.d"))
    node.write(f"{UNITS}/kubelet.service", "\n".join(["[Service]", *lines, ""]))


def tuned_settings(node, **tables):
    """Also proves that the change holds still, and can be undone."""
    before = node.persistent_files()
    assert node.problems(**tables) == ""
    node.apply(**tables)
    assert node.apply(**tables)[0] == []
    settings, files = node.platform().kubelet.settings(), node.persistent_files()
    assert (settings["cpuManagerPolicy"], settings["reservedSystemCPUs"]) == ("static", "0,4")
    assert not node.path(CHECKPOINT).exists()
    node.rollback()
    assert node.persistent_files() == before
    return settings, {f"/{path}": (text or b"").decode() for path, text in files.items()}


def test_nodeadms_layout_is_tuned(node):
    kubelet_unit(
        node,
        "Slice=runtime.slice",
        "EnvironmentFile=/etc/eks/kubelet/environment",
        "ExecStart=/usr/bin/kubelet $NODEADM_KUBELET_ARGS",
    )
    node.write("/etc/eks/kubelet/environment", "NODEADM_KUBELET_ARGS=--config=/etc/k.json --v=2")
    node.write("/etc/k.json", '{\n\t"kubeReservedCgroup": "/runtime"\n}')
    settings, files = tuned_settings(node)
    assert (settings["kubeReservedCgroup"], settings["staticPodPath"]) == (
        "",
        paths.PROBE_MANIFESTS,
    )
    assert "AllowedCPUs=0,4" in files[f"{paths.UNIT_FOLDER}/runtime.slice.d/90-nodetune.conf"]
    assert paths.enabling_link(paths.AGENT_UNIT, "kubelet.service") in files


def test_a_flag_driven_kubelet_of_any_age_has_its_flags_replaced(node):
    kubelet_unit(
        node,
        "Slice=kubelet.slice",
        "EnvironmentFile=/etc/default/kubelet",
        "ExecStart=/usr/local/bin/kubelet --enable-server $KUBELET_FLAGS",
    )
    flags = "--cpu-manager-policy=none --kube-reserved-cgroup=/kubelet.slice --max-pods=30"
    node.write("/etc/default/kubelet", f"KUBELET_FLAGS={flags}\nKUBELET_NODE_LABELS=a=b\n")
    node.facts["kubelet_version"] = "Kubernetes v1.29.0"
    settings, files = tuned_settings(node, kubelet={"policy_options": ["full-pcpus-only"]})
    assert (settings["kubeReservedCgroup"], settings["maxPods"]) == ("", 30)
    assert "--cpu-manager-policy-options=full-pcpus-only=true" in files["/etc/default/kubelet"]
    assert f"{paths.UNIT_FOLDER}/kubelet.slice.d/90-nodetune.conf" in files
    node.apply(kubelet={"policy_options": ["full-pcpus-only"]})
    node.apply()
    assert "full-pcpus-only" not in node.read("/etc/default/kubelet")


@pytest.fixture(params=["k3s", "k3s-agent", "rke2-server", "rke2-agent"])
def rancher(node, request):
    node.name, node.unit = request.param.split("-")[0], f"{request.param}.service"
    node.drop_ins = f"/var/lib/rancher/{node.name}/agent/etc/kubelet.conf.d"
    for unit in ("kubelet.service", "containerd.service"):
        node.stop(unit)
        node.path(f"{UNITS}/{unit}").unlink()
    node.write(f"{UNITS}/{node.unit}", f"[Service]\nExecStart=/usr/local/bin/{node.name} agent\n")
    node.write(f"{node.drop_ins}/00-{node.name}-defaults.conf", "staticPodPath: /manifests\n")
    node.start(node.unit)
    node.facts |= {"nri": "on", "kubelet_version": f"{node.name} version v1.33.1+{node.name}1"}
    return node


def test_k3s_and_rke2_are_tuned_through_their_own_unit_and_folder(rancher):
    _, files = tuned_settings(rancher)
    assert f"systemctl restart {rancher.unit}" in rancher.commands
    assert {f"Before={rancher.unit}", "Type=exec"} <= set(files[AGENT].splitlines())


def test_what_k3s_and_rke2_cannot_do_is_refused(rancher):
    assert "cannot hold the kubelet" in rancher.problems(tiers={"gate": "strict"})
    rancher.write(
        f"/etc/rancher/{rancher.name}/config.yaml", "kubelet-arg: cpu-manager-policy=none"
    )
    rancher.write(f"/etc/rancher/{rancher.name}/config.yaml.d/a.yaml", "kubelet-arg+: [v=2]")
    assert "overruled by its flag --cpu-manager-policy=none" in rancher.problems()
    shutil.rmtree(rancher.path(rancher.drop_ins))
    rancher.facts["kubelet_version"] = f"{rancher.name} version v1.31.4+{rancher.name}1"
    assert "1.32 or later" in rancher.problems()


def test_gke_is_refused_and_pointed_to_its_own_route(node):
    kubelet_unit(node, "ExecStart=/home/kubernetes/bin/kubelet $KUBELET_OPTS")
    assert "nodetune plan --gke" in node.problems()


def test_arm_is_accepted_and_other_processors_and_a_cgroup_root_are_refused(node):
    node.facts["processor"] = "aarch64"
    assert node.problems() == ""
    node.facts["processor"] = "ppc64le"
    node.write(KUBELET_CONFIG, "cgroupRoot: /kubelet\n")
    assert "ppc64le is unsupported" in node.problems()
    assert "cgroupRoot is unsupported" in node.problems()


def test_nri_is_turned_on_in_the_gpu_operators_import_where_that_decides(node):
    main, nvidia = "/etc/containerd/config.toml", "/etc/containerd/conf.d/99-nvidia.toml"
    node.write(main, 'version = 2\nimports = ["conf.d/*.toml"]\n')
    node.write(nvidia, 'version = 2\n[plugins."io.containerd.nri.v1.nri"]\ndisable = true\n')
    _, files = tuned_settings(node)
    assert ("nri" in files[main], "disable = false" in files[nvidia]) == (False, True)


def test_containerd_1_6_is_left_alone(node):
    node.facts["nri"] = "absent"
    _, files = tuned_settings(node)
    assert ("nri" in files["/etc/containerd/config.toml"], AGENT in files) == (False, True)


def test_a_slice_that_has_yet_to_start_is_told_by_property_once(node):
    kubelet_unit(node, "Slice=runtime.slice", "ExecStart=/usr/bin/kubelet --config-dir=/etc/k.d")
    node.apply()
    node.apply()
    node.rollback()
    assert [
        line.partition("runtime.slice ")[2] for line in node.commands if "runtime.slice" in line
    ] == [
        "AllowedCPUs=0,4 CPUWeight=10000",
        "AllowedCPUs= CPUWeight=",
    ]


def test_a_flag_driven_kubelet_gets_one_flag_for_each_policy_option(node):
    kubelet_unit(
        node, "EnvironmentFile=/etc/default/kubelet", "ExecStart=/bin/kubelet $KUBELET_FLAGS"
    )
    flag, own = "--cpu-manager-policy-options", "distribute-cpus-across-numa"
    node.write("/etc/default/kubelet", f"KUBELET_FLAGS={flag}={own}=true\n")
    ours = ["full-pcpus-only", "strict-cpu-reservation"]
    _, files = tuned_settings(node, kubelet={"policy_options": ours})
    words = files["/etc/default/kubelet"].replace('"', " ").split()
    assert {w for w in words if flag in w} == {f"{flag}={name}=true" for name in [own, *ours]}
