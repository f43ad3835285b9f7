import json
from pathlib import Path

import pytest
import yaml

from nodetune.cluster.check import node_groups, schedulability, workloads
from nodetune.cluster.objects import ApiPod
from nodetune.model.errors import InputError

GROUPS = Path(__file__).parents[2] / "formats/v1/node-groups.yaml"
ACCELERATOR = "k8s.amazonaws.com/accelerator"
TAG = "k8s.io/cluster-autoscaler/node-template/"
ONLY_WHILE = "only-while-a-node-exists"


def spec(selector=None, *terms, limits=None, **more):
    resources = {"limits": {"nvidia.com/gpu": 1, **(limits or {})}}
    listed = [{"matchExpressions": [{"key": k, "operator": o, "values": v}]} for k, o, v in terms]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": listed}}
    return {
        "containers": [{"name": "main", "resources": resources}],
        "nodeSelector": selector,
        "affinity": {"nodeAffinity": required} if terms else None,
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        **more,
    }


@pytest.fixture
def groups(tmp_path):
    def read(document):
        (tmp_path / "groups.yaml").write_text(yaml.safe_dump(document))
        return node_groups.read(tmp_path / "groups.yaml")

    return read


def verdict(groups, *arguments, **more):
    return schedulability.check(ApiPod.read({"spec": spec(*arguments, **more)}), groups).verdict


def test_a_label_that_no_group_has_is_named_in_any_kind_of_workload(nodetune, tmp_path):
    template = {"spec": spec({"gpu-type": "v100"})}
    objects = [
        {"kind": "Service", "metadata": {"name": "web"}, "spec": {}},
        {"kind": "Deployment", "metadata": {"name": "web"}, "spec": {"template": template}},
        None,
        {"kind": "List", "items": [{"kind": "Pod", "metadata": {"name": "good"}, "spec": spec()}]},
        {"metadata": {"name": "cron"}, "spec": {"jobTemplate": {"spec": {"template": template}}}},
    ]
    (tmp_path / "pods.yaml").write_text(yaml.safe_dump_all(objects))
    done = nodetune("cluster", "check", tmp_path / "pods.yaml", "--node-groups", GROUPS, "--json")
    pods = json.loads(done.stdout)["pods"]
    verdicts = {name: pod["verdict"] for name, pod in pods.items()}
    assert (verdicts, done.returncode) == ({"web": "never", "good": "fits", "cron": "never"}, 1)
    assert f"no label gpu-type (there is {ACCELERATOR}=nvidia-tesla-v100)" in pods["web"]["reason"]


@pytest.mark.parametrize(
    ("pod", "expected", "named"),
    [
        (spec({ACCELERATOR: "nvidia-tesla-v100"}), "fits", "v100"),
        (spec(None, ("a", "Exists", None), (ACCELERATOR, "NotIn", ["t4"])), "fits", "v100"),
        (spec({ACCELERATOR: "t4"}), "never", "the label is"),
        (spec(tolerations=[]), "unknown", "nvidia.com/gpu=true:NoSchedule, unless the cluster"),
        (spec(limits={"nvidia.com/mig-1g.5gb": 1}), "unknown", "mig"),
        (spec(resourceClaims=[{"name": "gpu"}]), "unknown", "resource claims not judged"),
        (
            spec(limits={"nvidia.com/gpu": 2}),
            "never",
            "requests 2 of nvidia.com/gpu, and there is 1",
        ),
        (spec(limits={"memory": "64Gi"}), "never", "64Gi of memory"),
        (spec(initContainers=[{"resources": {"requests": {"cpu": 8}}}]), "never", "8 of cpu"),
        (spec({"team": "vision"}), ONLY_WHILE, "no label team"),
        (spec({"nvidia.com/gpu.product": "Tesla-V100"}), ONLY_WHILE, "gpu.product"),
        (spec({"nodetune.io/tuned": True}), ONLY_WHILE, "tuned=true"),
        (spec({"topology.kubernetes.io/zone": "a"}), "unknown", "zone"),
        (spec(limits={"vpc.amazonaws.com/efa": 1}), "unknown", "efa"),
    ],
)
def test_each_kind_of_mismatch_gets_its_verdict_and_reason(pod, expected, named):
    finding = schedulability.check(ApiPod.read({"spec": pod}), node_groups.read(GROUPS))
    assert (finding.verdict, named in finding.reason) == (expected, True), finding


def test_eksctls_own_groups_scale_from_zero_only_by_their_tags(groups):
    group = {"name": "g", "instanceType": "p3.2xlarge", "minSize": 0, "labels": {"gpu": "v100"}}
    for key, more, expected in (
        ("nodeGroups", {}, ONLY_WHILE),
        ("nodeGroups", {"minSize": 1}, "fits"),
        ("nodeGroups", {"tags": {f"{TAG}label/gpu": "v100"}}, "fits"),
        ("nodeGroups", {"propagateASGTags": True}, "fits"),
        ("managedNodeGroups", {}, "fits"),
        ("managedNodeGroups", {"maxSize": 0}, "never"),
        ("managedNodeGroups", {"instanceType": "p9.huge"}, "unknown"),
    ):
        read = groups({"kind": "ClusterConfig", key: [{**group, **more}]})
        assert verdict(read, {"gpu": "v100"}) == expected, (key, more)


def test_cloud_listings_are_read_and_untainted_gpu_groups_get_a_warning(groups):
    tags = {f"{TAG}label/gpu": "a", f"{TAG}resources/nvidia.com/gpu": "4"}
    listed = [{"Key": key, "Value": value} for key, value in tags.items()]
    aws = groups({"AutoScalingGroups": [{"AutoScalingGroupName": "bare", "Tags": listed}]})
    assert verdict(aws, {"gpu": "a"}) == "fits"
    config = {
        "machineType": "n1-standard-8",
        "accelerators": [{"acceleratorType": "nvidia-tesla-v100", "acceleratorCount": "1"}],
        "taints": [{"key": "nvidia.com/gpu", "value": "present", "effect": "NO_SCHEDULE"}],
    }
    gke = groups([{"name": "pool", "config": config}])
    assert verdict(gke, {"cloud.google.com/gke-accelerator": "nvidia-tesla-v100"}) == "fits"
    assert verdict(gke, {"gpu-type": "v100"}) == "never"
    warnings = schedulability.warnings([*aws, *gke, *node_groups.read(GROUPS)])
    assert [warning.split()[0] for warning in warnings] == ["bare"]


def test_a_nodepool_offers_what_its_requirements_allow(groups):
    def pool(key, *values, **more):
        rules = [
            {"key": f"karpenter.k8s.aws/instance-{key}", "operator": "In", "values": list(values)},
            {"key": "team", "operator": "In", "values": ["a", "b"]},
        ]
        own = {"template": {"spec": {"requirements": rules}}, **more}
        return groups({"kind": "NodePool", "metadata": {"name": "pool"}, "spec": own})

    name = "karpenter.k8s.aws/instance-gpu-name"
    assert verdict(pool("family", "p3"), {name: "v100", "team": "b"}) == "fits"
    assert verdict(pool("family", "p3"), {name: "t4"}) == "never"
    assert verdict(pool("family", "p3"), {"team": "c"}) == "never"
    assert verdict(pool("family", "p3"), {"gpu-type": "v100"}) == "never"
    assert verdict(pool("family", "p3"), limits={"nvidia.com/gpu": 16}) == "never"
    assert verdict(pool("family", "p3", limits={"nvidia.com/gpu": 0})) == "never"
    assert verdict(pool("family", "p3", "p9"), {name: "x900"}) == "unknown"
    assert verdict(pool("category", "c", "m")) == "never"
    unnamed = node_pool({f"{AUTO}instance-family": ["g6e"]})
    del unnamed["spec"]["template"]["spec"]["nodeClassRef"]
    assert verdict(groups(unnamed), {f"{AUTO}instance-gpu-name": "l40s"}) == "fits"
    assert verdict(pool("category", "g"), None, (f"{name[:-4]}count", "Gt", ["4"])) == "fits"


AWS, AUTO, TYPE = "karpenter.k8s.aws/", "eks.amazonaws.com/", "node.kubernetes.io/instance-type"
ZONE, ZONE_ID = "topology.kubernetes.io/zone", "topology.k8s.aws/zone-id"
TAINT = {"key": "nvidia.com/gpu", "value": "true", "effect": "NoSchedule"}


def node_pool(allowed, kind="EC2NodeClass", taints=(TAINT,), **more):
    own = {
        "nodeClassRef": {"kind": kind, "name": "default"},
        "requirements": [{"key": k, "operator": "In", "values": v} for k, v in allowed.items()],
        "taints": list(taints),
    }
    pool = {"template": {"spec": own}, **more}
    return {"kind": "NodePool", "metadata": {"name": "pool"}, "spec": pool}


def eksctl(key="managedNodeGroups", **more):
    group = {"name": "gpu", "instanceType": "g5.xlarge", "minSize": 0, "taints": [TAINT], **more}
    group = {name: value for name, value in group.items() if value is not None}
    return {"kind": "ClusterConfig", "metadata": {"name": "prod"}, key: [group]}


def listing(**more):
    overrides = {"LaunchTemplate": {"Overrides": [{"InstanceType": "g5.xlarge"}]}}
    group = {"AutoScalingGroupName": "asg", "MixedInstancesPolicy": overrides, **more}
    return {"AutoScalingGroups": [group]}


SMALL, G5 = node_pool({TYPE: ["g5.xlarge"]}), node_pool({f"{AWS}instance-family": ["g5", "m5"]})
AUTO_G6E = node_pool({f"{AUTO}instance-family": ["g6e"]}, "NodeClass")
RESERVING = {
    "kind": "EC2NodeClass",
    "metadata": {"name": "default"},
    "spec": {
        "kubelet": {
            "systemReserved": {"memory": "2Gi"},
            "evictionHard": {"memory.available": "10%"},
        }
    },
}


@pytest.mark.parametrize(
    ("document", "limits", "expected"),
    [
        (SMALL, {"memory": "15Gi"}, "never"),
        (SMALL, {"memory": "14Gi"}, "unknown"),
        (SMALL, {"memory": "12Gi", "cpu": 3}, "fits"),
        (SMALL, {"cpu": 4}, "never"),
        (SMALL, {"cpu": 3.9}, "unknown"),
        ([SMALL, RESERVING], {"memory": "12Gi"}, "never"),
        (node_pool({TYPE: ["g4dn.xlarge"]}), {"memory": "15Gi"}, "never"),
        (G5, {"memory": "15Gi"}, "fits"),
        (G5, {"nvidia.com/gpu": 9}, "never"),
        (node_pool({f"{AWS}instance-family": ["g5"]}, limits={"cpu": 7.95}), {"cpu": 5}, "never"),
        (eksctl(), {"memory": "15Gi"}, "never"),
        (eksctl(), {"memory": "12Gi"}, "fits"),
        (eksctl(instanceTypes=["g5.xlarge", "g5.2xlarge"]), {"memory": "20Gi"}, "unknown"),
        (eksctl(tags={f"{TAG}resources/memory": "16Gi"}), {"memory": "15Gi"}, "never"),
        (eksctl(tags={f"{TAG}resources/nvidia.com/gpu": "4"}), {"nvidia.com/gpu": 2}, "fits"),
    ],
)
def test_a_node_offers_less_than_its_instance_type_has(groups, document, limits, expected):
    assert verdict(groups(document), limits=limits) == expected


@pytest.mark.parametrize(
    ("document", "rule", "expected"),
    [
        (G5, (f"{AWS}instance-gpu-memory", "Gt", ["40000"]), "never"),
        (G5, (f"{AWS}instance-gpu-memory", "Gt", ["20000"]), "fits"),
        (G5, (f"{AWS}instance-generation", "Gt", ["5"]), "never"),
        (G5, (f"{AWS}instance-local-nvme", "Gt", ["9000"]), "unknown"),
        (G5, (f"{AUTO}instance-family", "In", ["g5"]), "never"),
        (G5, ("beta.kubernetes.io/instance-type", "In", ["g5.2xlarge"]), "fits"),
        (G5, (ZONE_ID, "In", ["use1-az4"]), "unknown"),
        (G5, (ZONE, "In", ["mars-1a"]), "unknown"),
        (node_pool({ZONE_ID: ["use1-az4", "use1-az6"]}), (ZONE_ID, "In", ["use1-az4"]), "fits"),
        (node_pool({ZONE_ID: ["use1-az6"]}), (ZONE_ID, "In", ["use1-az4"]), "never"),
        (
            node_pool({f"{AWS}instance-cpu-manufacturer": ["aws"]}),
            ("a", "DoesNotExist", []),
            "unknown",
        ),
        (
            node_pool({"kubernetes.io/os": ["windows"]}),
            ("kubernetes.io/os", "In", ["linux"]),
            "never",
        ),
        (node_pool({}, replicas=0), ("a", "DoesNotExist", []), "never"),
        (node_pool({}, replicas=2), (f"{AWS}instance-gpu-name", "In", ["t4"]), "unknown"),
        (AUTO_G6E, (f"{AUTO}instance-gpu-name", "In", ["l40s"]), "fits"),
        (AUTO_G6E, (f"{AUTO}instance-gpu-name", "In", ["h100"]), "never"),
        (AUTO_G6E, (f"{AUTO}compute-type", "In", ["auto"]), "fits"),
        (AUTO_G6E, (f"{AWS}instance-gpu-name", "In", ["l40s"]), "never"),
        (eksctl(), ("alpha.eksctl.io/nodegroup-name", "In", ["gpu"]), "fits"),
        (eksctl(), ("alpha.eksctl.io/cluster-name", "In", ["test"]), "never"),
        (eksctl(), (f"{AUTO}nodegroup", "In", ["gpu"]), "fits"),
        (eksctl(), (f"{AUTO}capacityType", "In", ["SPOT"]), "never"),
        (eksctl(), (ZONE_ID, "In", ["use1-az4"]), "unknown"),
        (eksctl(availabilityZones=["a", "b"]), (ZONE, "In", ["b"]), "unknown"),
        (eksctl(availabilityZones=["a", "b"]), (ZONE, "In", ["c"]), "never"),
        (eksctl(minSize=1), ("nvidia.com/gpu.product", "In", ["H100"]), "unknown"),
        (eksctl("nodeGroups"), ("alpha.eksctl.io/nodegroup-name", "In", ["gpu"]), "unknown"),
        (eksctl("nodeGroups", minSize=None, labels={"a": "b"}), ("a", "In", ["b"]), "fits"),
        (listing(), ("team", "In", ["a"]), "never"),
        (listing(MinSize=1), ("team", "In", ["a"]), "unknown"),
        (
            listing(Tags=[{"Key": "eks:nodegroup-name", "Value": "a"}]),
            ("a", "In", ["b"]),
            "unknown",
        ),
        ([SMALL, {"kind": "MachineDeployment"}], ("team", "In", ["a"]), "unknown"),
    ],
)
def test_a_selector_gets_the_right_verdict_or_unknown(groups, document, rule, expected):
    assert verdict(groups(document), None, rule) == expected


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (eksctl(), "fits"),
        (AUTO_G6E, "fits"),
        (SMALL, "unknown"),
        (eksctl(taints=[TAINT | {"effect": "NoExecute"}]), "never"),
        (eksctl(taints=[TAINT | {"key": "dedicated"}]), "never"),
        (eksctl(taints=[TAINT | {"key": "node.cilium.io/agent-not-ready"}]), "unknown"),
    ],
)
def test_a_gpu_request_tolerates_the_taint_of_its_name_on_eks(groups, document, expected):
    assert verdict(groups(document), tolerations=[]) == expected


def test_auto_modes_own_pools_have_no_gpu(groups):
    pools = groups({"kind": "ClusterConfig", "autoModeConfig": {"enabled": True}})
    assert verdict(pools) == "never"
    assert verdict(pools, {"kubernetes.io/arch": "amd64"}, limits={"nvidia.com/gpu": 0}) == "fits"


def test_a_node_class_may_be_in_a_file_of_its_own(tmp_path):
    for name, document in (("pool", SMALL), ("class", RESERVING)):
        (tmp_path / name).write_text(yaml.safe_dump(document))
    read = node_groups.read(tmp_path / "pool", tmp_path / "class")
    assert verdict(read, limits={"memory": "12Gi"}) == "never"


def nested_aliases(form):
    levels = (f"a{n + 1}: &a{n + 1} " + form.format(", ".join([f"*a{n}"] * 30)) for n in range(9))
    return "\n".join(["a0: &a0 {x: y}", *levels])


def test_aliases_and_merges_of_a_usual_size_are_read(tmp_path):
    pod = (
        "{kind: Pod, metadata: {name: a}, spec: {containers: [&c {resources: {limits: {cpu: 1}}}, "
    )
    (tmp_path / "pod.yaml").write_text(pod + "*c, {<<: *c}]}}")
    assert workloads.read_pods(tmp_path / "pod.yaml")["a"].requests["cpu"] == 3000


def test_custom_objects_are_judged_or_named(nodetune, tmp_path):
    def custom(kind, name, **own):
        return {"apiVersion": "a.example/v1", "kind": kind, "metadata": {"name": name}, "spec": own}

    one, eight = ({"limits": {"nvidia.com/gpu": count}} for count in (1, 8))
    placed = {"nodeSelector": {"gpu-type": "v100"}}
    override = {"targetJobs": [{"name": "node"}], "spec": {"containers": [{"name": "node"}]}}
    deep = {"template": {"spec": spec(limits={"cpu": 64})}}
    objects = [
        custom(
            "TrainJob",
            "large",
            trainer={"resourcesPerNode": eight},
            podTemplateOverrides=[override],
        ),
        custom("TrainJob", "small", trainer={"resourcesPerNode": one}),
        custom("TrainJob", "placed", podTemplateOverrides=[{**override, "spec": placed}]),
        custom("InferenceService", "llm", predictor={"model": {"resources": eight}}),
        custom("InferenceService", "own", predictor={"containers": [{"resources": one}], **placed}),
        custom("InferenceService", "tiny", predictor={"sklearn": {"resources": one}}),
        custom("SparkApplication", "spark", executor={"gpu": {"quantity": 8}}),
        custom("Wrapper", "deep", a=[{"b": [{"c": [{"d": deep}]}]}]),
    ]
    (tmp_path / "pods.yaml").write_text(yaml.safe_dump_all(objects))
    done = nodetune("cluster", "check", tmp_path / "pods.yaml", "--node-groups", GROUPS, "--json")
    pods = json.loads(done.stdout)["pods"]
    never = [name for name, pod in pods.items() if pod["verdict"] == "never"]
    assert sorted(never) == ["deep", "large", "llm", "own", "placed"]
    for name in ("small", "tiny", "spark"):
        assert (pods[name]["verdict"], "not judged" in pods[name]["reason"]) == ("unknown", True)


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (workloads.read_pods, "a: [", "line 1 is not valid YAML"),
        (workloads.read_pods, "a:\n\tb: c", "line 2 is not valid YAML: it is indented with a tab"),
        (workloads.read_pods, "kind: Service", "has no pod"),
        (workloads.read_pods, "kind: Pod\nspec: {container: []}", "lacks 'containers'"),
        (
            workloads.read_pods,
            "spec: {containers: [{resources: {limits: {cpu: x}}}]}",
            "wrong form",
        ),
        (workloads.read_pods, nested_aliases("[{}]"), "aliases that repeat over"),
        (node_groups.read, nested_aliases("{{<<: [{}]}}"), "aliases that repeat over"),
        (workloads.read_pods, "a: &a [*a]", "aliases that repeat over"),
        (workloads.read_pods, "[" * 200_000, "nested over 100"),
        (workloads.read_pods, "- " * 200_000, "nested over 100"),
        (workloads.read_pods, "a: *b", "undefined alias"),
        (node_groups.read, "{kind: NodePool, metadata: , spec: {template: {}}}", "lacks 'name'"),
        (node_groups.read, "kind: Provisioner", "has no node group"),
        (node_groups.read, "groups: []", "has no node group"),
        (node_groups.read, "nodeGroups: [{}]", "lacks 'name'"),
        (node_groups.read, "nodeGroups: [{name: a, taints: [gpu]}]", "needs a key and an effect"),
        (node_groups.read, "nodeGroups: [{name: a, label: {a: b}}]", "did you mean labels"),
        (node_groups.read, "nodeGroups: [{name: a, maxSize: many}]", "'many' for maxSize"),
        (node_groups.read, "nodeGroups: [{name: a, availabilityZones: b}]", "availabilityZones"),
        (node_groups.read, "version: 2\nnodeGroups: []", "has version 2"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_bad_files_are_refused_with_the_cause(tmp_path, read, text, cause):
    (tmp_path / "file.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "file.yaml")


def test_a_pod_that_was_not_judged_fails_the_command(nodetune, tmp_path):
    pod = {"kind": "Pod", "metadata": {"name": "a"}, "spec": spec(resourceClaims=[{"name": "gpu"}])}
    (tmp_path / "pod.yaml").write_text(json.dumps(pod))
    done = nodetune("cluster", "check", tmp_path / "pod.yaml", "--node-groups", GROUPS)
    assert (done.returncode, done.stdout.split()[:2]) == (1, ["a:", "unknown"])
    assert "resource claims not judged" in " ".join(done.stdout.split())


def apart(key):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": {"app": "a"}}}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
    return {"affinity": {"podAntiAffinity": required}}


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": "a"}}]}, "unknown"),
        ({"runtimeClassName": "kata"}, "unknown"),
        ({"schedulerName": "volcano"}, "unknown"),
        ({"topologySpreadConstraints": [{"whenUnsatisfiable": "DoNotSchedule"}]}, "unknown"),
        (apart("topology.kubernetes.io/zone"), "unknown"),
        (apart("kubernetes.io/hostname"), "fits"),
    ],
)
def test_nothing_that_could_keep_a_pod_off_a_new_node_is_passed_over(tmp_path, more, expected):
    (tmp_path / "pod.yaml").write_text(json.dumps({"kind": "Pod", "spec": spec(**more)}))
    [pod] = workloads.read_pods(tmp_path / "pod.yaml").values()
    assert schedulability.check(pod, node_groups.read(GROUPS)).verdict == expected
