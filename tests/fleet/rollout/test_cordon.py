"""What `Cluster` reads and writes. tests/lab has it against a real API server."""

import json

import pytest

from nodetune.fleet.rollout.cluster import ANNOTATION, Cluster
from tests.stand_ins.node_api import StandInNodeApi

KARPENTER = "karpenter.sh/do-not-disrupt"
AUTOSCALER = "cluster-autoscaler.kubernetes.io/scale-down-disabled"


@pytest.fixture
def api(tmp_path):
    with StandInNodeApi(tmp_path, "a", "boot") as api:
        yield api


@pytest.mark.parametrize("theirs", [{}, {KARPENTER: "true"}, {AUTOSCALER: "false"}], ids=str)
def test_autoscalers_keep_a_cordoned_node_and_get_their_own_annotations_back(api, theirs):
    api.annotations.update(theirs)
    Cluster(api.kubeconfig, None).cordon("a")
    assert (api.annotations[KARPENTER], api.annotations[AUTOSCALER]) == ("true", "true")
    assert len(api.patches) == 1
    Cluster(api.kubeconfig, None).cordon("a")
    Cluster(api.kubeconfig, None).uncordon("a")
    assert (api.annotations, api.node["spec"]) == (theirs, {})


@pytest.mark.parametrize("resumed", [False, True])
def test_a_cordon_whose_record_names_no_annotations_is_lifted(api, resumed):
    record = {"version": 1, "uncordon": True, "gpus": {}}
    api.annotations.update({ANNOTATION: json.dumps(record), KARPENTER: "true"})
    api.node["spec"]["unschedulable"] = True
    if resumed:
        Cluster(api.kubeconfig, None).cordon("a")
        assert api.annotations[AUTOSCALER] == "true"
    Cluster(api.kubeconfig, None).uncordon("a")
    assert (api.annotations, api.node["spec"]) == ({KARPENTER: "true"}, {})


def test_a_pod_is_listed_whatever_its_name(api):
    api.bind("nodetune-connector-x")
    assert list(map(str, Cluster(api.kubeconfig, None).list_pods("a"))) == [
        "jobs/nodetune-connector-x"
    ]
