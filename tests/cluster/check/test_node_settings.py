"""A node group's setting that decides whether a pod fits is judged, or named under `unknown`.

The defaults and the instance types' figures are those of Karpenter's and eksctl's sources.
"""

import json

import pytest

from nodetune.cluster.check import node_groups, schedulability, workloads
from tests.cluster.check.test_check import (
    AUTO,
    ONLY_WHILE,
    TAG,
    TAINT,
    TYPE,
    ZONE,
    eksctl,
    listing,
    node_pool,
    spec,
)

STORAGE, EFA, GPU = "ephemeral-storage", "vpc.amazonaws.com/efa", "nvidia.com/gpu"
CAPACITY = "karpenter.sh/capacity-type"
AL2023 = [{"alias": "al2023@latest"}]


@pytest.fixture
def judge(tmp_path):
    def finding(groups, pod, expected, named):
        (tmp_path / "groups.json").write_text(json.dumps(groups))
        (tmp_path / "pod.json").write_text(json.dumps({"kind": "Pod", "spec": pod}))
        [read] = workloads.read_pods(tmp_path / "pod.json").values()
        found = schedulability.check(read, node_groups.read(tmp_path / "groups.json"))
        assert (found.verdict, named in found.reason) == (expected, True), found

    return finding


def karpenter(kind="g5.2xlarge", allowed=None, pool=None, status=None, **settings):
    own = {"amiSelectorTerms": AL2023, **settings}
    node_class = {"kind": "EC2NodeClass", "metadata": {"name": "default"}, "spec": own}
    rules = {TYPE: [kind], **(allowed or {})}
    return [node_pool(rules, **(pool or {})), {**node_class, "status": status}]


def auto_mode(**settings):
    node_class = {"kind": "NodeClass", "metadata": {"name": "default"}, "spec": settings}
    return [
        node_pool({f"{AUTO}instance-size": ["2xlarge"], TYPE: ["g5.2xlarge"]}, "NodeClass"),
        node_class,
    ]


def volume(size, device="/dev/xvda", **more):
    return {"blockDeviceMappings": [{"deviceName": device, "ebs": {"volumeSize": size}, **more}]}


def gke(pool=None, accelerator=None, **config):
    gpus = [{"acceleratorType": "nvidia-l4", "acceleratorCount": "1", **(accelerator or {})}]
    own = {"machineType": "g2-standard-8", "accelerators": gpus, **config}
    return [{"name": "pool", "config": own, **(pool or {})}]


@pytest.mark.parametrize(
    ("groups", "expected", "named"),
    [
        (karpenter(kubelet={"maxPods": 1}), "never", "maxPods is 1"),
        (karpenter(kubelet={"maxPods": 0}), "never", "maxPods is 0"),
        (karpenter(kubelet={"maxPods": 4}), "unknown", "maxPods is 4"),
        (karpenter(kubelet={"maxPods": 20}), "fits", ""),
        (karpenter("g9.xlarge", kubelet={"maxPods": 1}), "never", "maxPods"),
        (karpenter(kubelet={"maxPods": 110, "podsPerCore": 1}), "unknown", "podsPerCore is 1"),
        (karpenter(kubelet={"podsPerCore": 2}), "fits", ""),
        (karpenter(kubelet={"maxPods": "vcpus * 2"}), "unknown", "maxPods"),
        (eksctl(maxPodsPerNode=1), "never", "maxPods"),
        (eksctl(maxPodsPerNode=0), "fits", ""),
        (eksctl("nodeGroups", kubeletExtraConfig={"maxPods": 1}), "never", "maxPods"),
        (gke({"maxPodsConstraint": {"maxPodsPerNode": "8"}}), "unknown", "maxPods"),
        (gke({"maxPodsConstraint": {"maxPodsPerNode": "110"}}), "fits", ""),
    ],
)
def test_daemon_sets_take_their_places_before_the_pod(judge, groups, expected, named):
    judge(groups, spec(), expected, named)


BOTTLEROCKET = {"amiSelectorTerms": [{"alias": "bottlerocket@latest"}]}
LOCAL_DISKS = {"preBootstrapCommands": ["setup-local-disks raid0"]}


@pytest.mark.parametrize(
    ("groups", "asked", "expected", "named"),
    [
        (karpenter(), "60Gi", "never", "20Gi"),
        (karpenter(**volume("40Gi")), "60Gi", "never", "40Gi"),
        (karpenter(**volume("300Gi")), "60Gi", "fits", ""),
        (karpenter(), "16Gi", "fits", ""),
        (karpenter(), "18Gi", "never", "at most 17Gi"),
        (karpenter(**volume("300Gi", "/dev/xvdb")), "60Gi", "never", "20Gi"),
        (karpenter(**volume("300Gi", "/dev/xvdb", rootVolume=True)), "60Gi", "fits", ""),
        (karpenter(**volume("300Gi"), **BOTTLEROCKET), "60Gi", "never", "20Gi"),
        (karpenter(**volume("300Gi", "/dev/xvdb"), **BOTTLEROCKET), "60Gi", "fits", ""),
        (karpenter(**volume("300Gi", "/dev/sda1"), amiFamily="Custom"), "60Gi", "fits", ""),
        (karpenter(instanceStorePolicy="RAID0"), "300Gi", "fits", ""),
        (karpenter(instanceStorePolicy="RAID0"), "400Gi", "never", "instance store"),
        (karpenter("g9.xlarge", instanceStorePolicy="RAID0"), "60Gi", "unknown", STORAGE),
        (
            karpenter(**volume("100Gi"), kubelet={"evictionHard": {"nodefs.available": "45%"}}),
            "60Gi",
            "never",
            "at most 54Gi",
        ),
        (
            karpenter(**volume("100Gi"), kubelet={"systemReserved": {STORAGE: "40Gi"}}),
            "60Gi",
            "never",
            "at most 49Gi",
        ),
        (karpenter()[:1], "60Gi", "unknown", "EC2NodeClass"),
        (auto_mode(ephemeralStorage={"size": "160Gi"}), "100Gi", "fits", ""),
        (auto_mode(), "100Gi", "unknown", "80Gi"),
        (auto_mode(), "500Gi", "never", "80Gi"),
        (eksctl(minSize=1), "60Gi", "fits", ""),
        (eksctl(minSize=1), "75Gi", "never", "80Gi"),
        (eksctl(minSize=1, **LOCAL_DISKS), "900Gi", "unknown", "preBootstrapCommands"),
        (eksctl(volumeSize=300), "60Gi", "unknown", f"{TAG}resources/{STORAGE}"),
        (eksctl(volumeSize=300, tags={f"{TAG}resources/{STORAGE}": "250Gi"}), "60Gi", "fits", ""),
        (eksctl(volumeSize=40, tags={f"{TAG}resources/{STORAGE}": "250Gi"}), "60Gi", "never", "40"),
        (gke(diskSizeGb=100), "60Gi", "unknown", "diskSizeGb"),
    ],
)
def test_the_disk_decides_on_ephemeral_storage(judge, groups, asked, expected, named):
    judge(groups, spec(limits={STORAGE: asked}), expected, named)


def interfaces(efas):
    cards = [{"networkCardIndex": card, "interfaceType": "efa-only"} for card in range(efas)]
    return {"networkInterfaces": [{"networkCardIndex": 0, "interfaceType": "interface"}, *cards]}


@pytest.mark.parametrize(
    ("groups", "asked", "expected", "named"),
    [
        (eksctl(instanceType="p5.48xlarge", efaEnabled=True), 32, "fits", ""),
        (karpenter("p5.48xlarge"), 32, "fits", ""),
        (karpenter("p5.48xlarge")[:1], 32, "fits", ""),
        (karpenter("g5.xlarge"), 1, "never", "g5.xlarge has 0"),
        (eksctl(efaEnabled=True), 1, "never", "g5.xlarge has 0"),
        (listing(), 1, "never", "g5.xlarge has 0"),
        (karpenter("p5en.48xlarge"), 32, "never", "there is 16"),
        (eksctl(instanceType="p5.48xlarge"), 32, "never", "efaEnabled"),
        (eksctl(instanceTypes=["p5.48xlarge", "p4d.24xlarge"], efaEnabled=True), 8, "never", "4"),
        (karpenter("p5.48xlarge", **interfaces(4)), 4, "fits", ""),
        (karpenter("p5.48xlarge", **interfaces(4)), 32, "never", "networkInterfaces"),
        (karpenter("g5.xlarge", **interfaces(4)), 0, "never", "no new node"),
        (karpenter("p5.48xlarge", pool={"limits": {EFA: 8}}), 8, "never", "no new node"),
    ],
)
def test_the_instance_type_and_its_interfaces_give_the_efas(judge, groups, asked, expected, named):
    judge(groups, spec(limits={EFA: asked}), expected, named)


def test_a_group_that_the_autoscaler_may_not_raise_from_zero_gets_a_warning(tmp_path):
    def warnings(**more):
        (tmp_path / "groups").write_text(json.dumps(eksctl(instanceType="p5.48xlarge", **more)))
        return " ".join(schedulability.warnings(node_groups.read(tmp_path / "groups")))

    assert "maxSize" in warnings()
    assert f"{TAG}resources/{EFA}" in warnings(maxSize=2, efaEnabled=True)
    assert not warnings(maxSize=2, efaEnabled=True, tags={f"{TAG}resources/{EFA}": "32"})


NOT_READY = {"conditions": [{"type": "Ready", "status": "False"}]}
OTHER_CLASS = {"kind": "EC2NodeClass", "metadata": {"name": "other"}}
RESERVATION = {"capacityReservationSelectorTerms": [{"id": "cr-1"}]}


@pytest.mark.parametrize(
    ("groups", "named"),
    [
        (karpenter(kubelet={"kubeReserved": {"memory": "max_pods * 11"}}), "kubeReserved"),
        (karpenter(kubelet={"topologyManagerPolicy": "single-numa-node"}), "topologyManagerPolicy"),
        (karpenter(kubelet={"reservedSystemCPUs": "0-3"}), "reservedSystemCPUs"),
        (karpenter(kubelet={"registerWithTaints": [TAINT]}), "registerWithTaints"),
        (karpenter(userData="spec:\n  kubelet:\n    config:\n      maxPods: 1"), "userData"),
        (karpenter(userData="sysctl -w vm.nr_hugepages=9000"), "hugepages"),
        (karpenter(cpuOptions={"nestedVirtualization": "enabled"}), "nestedVirtualization"),
        (karpenter(placementGroupSelector={"name": "a"}), "placementGroupSelector"),
        (karpenter(allowed={CAPACITY: ["reserved"]}, **RESERVATION), "reservations"),
        (karpenter(allowed={"karpenter.k8s.aws/capacity-reservation-id": ["a"]}), "reservation-id"),
        (karpenter(status=NOT_READY), "not Ready"),
        ([karpenter()[0] | {"status": NOT_READY}], "not Ready"),
        ([karpenter()[0], OTHER_CLASS], "EC2NodeClass default is not"),
        (eksctl(overrideBootstrapCommand="bootstrap.sh --max-pods=1"), "overrideBootstrapCommand"),
        (eksctl(bottlerocket={"settings": {"kubernetes": {"max-pods": 1}}}), "bottlerocket"),
        (eksctl(launchTemplate={"id": "lt-1"}), "launchTemplate"),
        (eksctl("nodeGroups", asgSuspendProcesses=["Launch"]), "Launch"),
        (listing(SuspendedProcesses=[{"ProcessName": "Launch"}]), "Launch"),
        (listing(Status="Delete in progress"), "Delete in progress"),
        (gke(sandboxConfig={"type": "GVISOR"}), "sandboxConfig"),
        (gke(imageType="WINDOWS_LTSC_CONTAINERD"), "imageType"),
        (gke(machineType="a4x-highgpu-4g"), "machineType"),
        (gke(kubeletConfig={"topologyManager": {"policy": "restricted"}}), "topologyManager"),
        (gke({"queuedProvisioning": {"enabled": True}}), "queuedProvisioning"),
        (gke({"status": "ERROR"}), "ERROR"),
    ],
)
def test_a_setting_that_is_not_modelled_is_named(judge, groups, named):
    judge(groups, spec(), "unknown", named)


SUBNETS = {"subnets": [{"zone": "a", "zoneID": "az1"}]}
TWO_ZONES = {ZONE: ["a", "b"]}
EITHER = {CAPACITY: ["reserved", "on-demand"]}
CLUSTER_TAGS = {"metadata": {"tags": {f"{TAG}taint/team": "a:NoSchedule"}}}
SHARED = {"gpuSharingConfig": {"maxSharedClientsPerGpu": "4"}}


def with_sysctl(name):
    return spec(securityContext={"sysctls": [{"name": name, "value": "1"}]})


@pytest.mark.parametrize(
    ("groups", "pod", "expected"),
    [
        (karpenter(userData="#!/bin/sh\nyum install -y htop"), spec(), "fits"),
        (karpenter(kubelet={"topologyManagerPolicy": "best-effort"}), spec(), "fits"),
        (karpenter(allowed=EITHER), spec(), "fits"),
        (karpenter(allowed=EITHER), spec({CAPACITY: "reserved"}), "never"),
        (karpenter(allowed=EITHER, **RESERVATION), spec({CAPACITY: "reserved"}), "unknown"),
        (karpenter(allowed={CAPACITY: ["reserved"]}), spec(), "never"),
        (karpenter(allowed=TWO_ZONES, status=SUBNETS), spec({ZONE: "a"}), "fits"),
        (karpenter(allowed=TWO_ZONES, status=SUBNETS), spec({ZONE: "b"}), "never"),
        (karpenter(allowed={ZONE: ["b"]}, status=SUBNETS), spec(), "never"),
        (karpenter(amiFamily="Windows2022"), spec({"kubernetes.io/os": "linux"}), "never"),
        (karpenter(), spec(os={"name": "windows"}), "never"),
        (karpenter(), with_sysctl("net.core.somaxconn"), "unknown"),
        (karpenter(), with_sysctl("net.ipv4.tcp_syncookies"), "fits"),
        (eksctl("nodeGroups") | CLUSTER_TAGS, spec(), "never"),
        (gke(accelerator=SHARED), spec(), "fits"),
        (gke(accelerator=SHARED), spec(limits={GPU: 2}), "unknown"),
        (gke(accelerator={"gpuPartitionSize": "1g.5gb"}), spec(limits={GPU: 2}), "unknown"),
        (gke(), spec(limits={GPU: 2}), "never"),
    ],
)
def test_other_settings_are_judged(judge, groups, pod, expected):
    judge(groups, pod, expected, "")


STARTING = {"key": "nodetune.io/starting", "effect": "NoSchedule"}
PREFIXED = STARTING | {"key": "startup-taint.cluster-autoscaler.kubernetes.io/nodetune"}
TUNED = {"nodetune.io/profile": "serving"}


def starting_pool(key):
    pool = node_pool({TYPE: ["g5.xlarge"]}, taints=[])
    pool["spec"]["template"]["metadata"] = {"labels": TUNED}
    pool["spec"]["template"]["spec"][key] = [STARTING]
    return pool


@pytest.mark.parametrize(
    ("groups", "expected", "named"),
    [
        (eksctl(taints=[STARTING], labels=TUNED), "unknown", "--startup-taint"),
        (eksctl(taints=[STARTING], labels=TUNED, minSize=1), "fits", ""),
        (eksctl(taints=[PREFIXED], labels=TUNED), "fits", ""),
        (eksctl("nodeGroups", taints=[PREFIXED], labels=TUNED), "fits", ""),
        (eksctl(taints=[PREFIXED]), "unknown", "nodetune.io/profile"),
        (eksctl(taints=[STARTING], minSize=1), "unknown", "nodetune.io/profile"),
        (starting_pool("startupTaints"), "fits", ""),
        (starting_pool("taints"), ONLY_WHILE, "startupTaints"),
    ],
)
def test_the_tuners_taint_is_known_to_pass(judge, groups, expected, named):
    judge(groups, spec(), expected, named)
