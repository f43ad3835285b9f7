"""What `Cluster` reads and writes. tests/lab has it against a real API server."""

import json

import pytest
from lightkube.resources.core_v1 import Node, Pod

from nodetune.fleet.rollout.cluster import ANNOTATION, Cluster
from nodetune.kube import client as kube

KARPENTER = "karpenter.sh/do-not-disrupt"
AUTOSCALER = "cluster-autoscaler.kubernetes.io/scale-down-disabled"


class StandInClient:
    """Holds one Node, and patches it as RFC 7386 says."""

    http = None  # only a pod with a resource claim needs it

    def __init__(self):
        self.annotations, self.patches = {}, []
        metadata = {"name": "a", "resourceVersion": "1", "annotations": self.annotations}
        self.node = {"metadata": metadata, "spec": {}}

    def get(self, kind, name):
        return Node.from_dict(json.loads(json.dumps(self.node)))

    def patch(self, kind, name, patch, patch_type):
        self.patches.append(patch)
        merge_patch(self.node, patch)


def merge_patch(target, patch):
    for key, value in patch.items():
        if value is None:
            target.pop(key, None)
        elif isinstance(value, dict):
            merge_patch(target.setdefault(key, {}), value)
        else:
            target[key] = value


@pytest.fixture
def client(monkeypatch):
    client = StandInClient()
    monkeypatch.setattr(kube, "connect", lambda kubeconfig, context: client)
    return client


@pytest.mark.parametrize("theirs", [{}, {KARPENTER: "true"}, {AUTOSCALER: "false"}], ids=str)
def test_autoscalers_keep_a_cordoned_node_and_get_their_own_annotations_back(client, theirs):
    client.annotations.update(theirs)
    Cluster(None, None).cordon("a")
    assert (client.annotations[KARPENTER], client.annotations[AUTOSCALER]) == ("true", "true")
    assert len(client.patches) == 1
    Cluster(None, None).cordon("a")
    Cluster(None, None).uncordon("a")
    assert (client.annotations, client.node["spec"]) == (theirs, {})


@pytest.mark.parametrize("resumed", [False, True])
def test_a_cordon_whose_record_names_no_annotations_is_lifted(client, resumed):
    record = {"version": 1, "uncordon": True, "gpus": {}}
    client.annotations.update({ANNOTATION: json.dumps(record), KARPENTER: "true"})
    client.node["spec"]["unschedulable"] = True
    if resumed:
        Cluster(None, None).cordon("a")
        assert client.annotations[AUTOSCALER] == "true"
    Cluster(None, None).uncordon("a")
    assert (client.annotations, client.node["spec"]) == ({KARPENTER: "true"}, {})


def test_a_pod_is_listed_whatever_its_name(client):
    metadata = {"namespace": "n", "name": "nodetune-connector-x", "uid": "u"}
    pod = Pod.from_dict({"metadata": metadata, "spec": {"containers": [{"name": "main"}]}})
    client.list = lambda kind, namespace, fields: [pod]
    assert list(map(str, Cluster(None, None).list_pods("a"))) == ["n/nodetune-connector-x"]
