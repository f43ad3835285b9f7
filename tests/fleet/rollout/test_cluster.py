import pytest

from nodetune.fleet.rollout.cluster import Cluster, ClusterNode, match
from nodetune.fleet.rollout.pods import PodInfo, fit_problem
from nodetune.model.changes import flatten
from nodetune.model.errors import InputError, NodetuneError
from nodetune.node.apply.scheduling import schedule
from tests.stand_ins import gpu_operator
from tests.stand_ins.gpu_operator import claim_status
from tests.stand_ins.node_api import StandInNodeApi


def cluster_node(name, **identity):
    return ClusterNode({"metadata": {"name": name}, "status": {"nodeInfo": identity}})


def container(cpu, **more):
    return {"resources": {"requests": {"cpu": cpu}}, **more}


def pod_info(qos="Burstable", **spec):
    metadata = {"namespace": "n", "name": "p", "uid": "u"}
    return PodInfo.read({"metadata": metadata, "spec": spec, "status": {"qosClass": qos}})


def test_a_host_is_matched_by_its_boot_and_else_by_more_than_a_machine_id(node):
    node.write("/etc/machine-id", "clone\n")
    node.write("/proc/sys/kernel/hostname", "GPU-1\n")
    clones = [cluster_node(name, machineID="clone") for name in ("gpu-1", "gpu-2")]
    running = cluster_node("other-name", bootID=node.platform().boot_id)
    assert match([*clones, running], node.platform()) is running
    assert match(clones, node.platform()) is clones[0]
    with pytest.raises(NodetuneError, match="matches no Node"):
        match([clones[1], cluster_node("gpu-1", machineID="of another cluster")], node.platform())


@pytest.mark.parametrize(
    ("spec", "millicpus"),
    [
        ({"containers": [container("250m"), container("1.5"), {}]}, 1750),
        ({"containers": [container("1")], "initContainers": [container("3")]}, 3000),
        (
            {
                "containers": [container("1")],
                "initContainers": [container("1", restartPolicy="Always")],
            },
            2000,
        ),
        ({"containers": [container("1")], "overhead": {"cpu": "100m"}, **container("2")}, 2100),
    ],
)
def test_a_pods_request_is_counted_as_the_kubelet_does(spec, millicpus):
    assert pod_info(**spec).millicpus == millicpus


def test_a_gpu_is_seen_as_a_limit_or_a_claim():
    limited = {"resources": {"limits": {"nvidia.com/mig-1g.10gb": "1"}}}
    assert pod_info(containers=[limited]).has_gpu
    assert pod_info(containers=[{}], resourceClaims=[{"name": "a"}]).has_gpu
    assert not pod_info(containers=[container("1")]).has_gpu


@pytest.mark.parametrize(
    ("version", "answer", "has_gpu"),
    [
        ("v1", claim_status("gpu-0", "gpu-1", admin=True), False),
        ("v1beta1", claim_status("gpu-0", admin=True), False),
        ("v1", claim_status("eth1", driver="dra.net"), False),
        ("v1", claim_status("channel-0", driver="compute-domain.nvidia.com"), False),
        ("v1", claim_status("gpu-0"), True),
        ("v1", {"allocation": {"devices": {"results": [7]}}}, True),
        ("v1", 403, True),
        ("v1", 404, True),
    ],
)
def test_a_claim_holds_a_gpu_unless_it_is_read_and_says_otherwise(
    tmp_path, version, answer, has_gpu
):
    pod = gpu_operator.pod_of(gpu_operator.operand(gpu_operator.DRA_EXPORTER))
    name = pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
    path = f"/apis/resource.k8s.io/{version}/namespaces/gpu-operator/resourceclaims/{name}"
    with StandInNodeApi(tmp_path, "a", "boot") as api:
        api.pods = [pod]
        api.claims[path] = answer if isinstance(answer, int) else {"spec": {}, "status": answer}
        [listed] = Cluster(api.kubeconfig, None).list_pods("a")
    assert listed.has_gpu == has_gpu


def test_pods_that_the_new_kubelet_would_not_admit_are_named(node):
    desired = node.desired(kubelet={"policy_options": ["full-pcpus-only"]})
    before = node.platform()
    after = before.after(flatten([c for step in schedule(before, desired) for c in step.now]))
    assert fit_problem([pod_info("Guaranteed", containers=[container("6")])], before, after) is None
    assert "n/p request 6.1 CPUs, and 6" in fit_problem(
        [pod_info(containers=[container("6100m")])], before, after
    )
    assert "rejects n/p" in fit_problem(
        [pod_info("Guaranteed", containers=[container("3")])], before, after
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("token: [secret", "damaged"),
        ("users: []", "'staging' not found"),
        ("contexts: [{name: staging, context: {user: secret}}]", "staging.cluster: Field required"),
        ("clusters: []\ncontexts: []", "'staging' not found"),
    ],
)
def test_a_bad_kubeconfig_is_named_without_being_quoted(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    with pytest.raises(InputError, match=cause) as raised:
        Cluster(tmp_path / "config", "staging")
    assert "secret" not in str(raised.value)


def test_huge_pages_must_leave_the_pods_their_memory(node):
    node.write("/proc/meminfo", "MemTotal: 8388608 kB\n")
    before = node.platform()
    node.apply(kernel={"hugepages_1g": 6})
    pods = [
        pod_info(containers=[{"resources": {"requests": {"memory": m}}}]) for m in ("1Gi", "2Gi")
    ]
    assert fit_problem(pods[:1], before, node.platform()) is None
    assert "3072 MiB, and huge pages would leave 2048 MiB" in fit_problem(
        pods, before, node.platform()
    )
