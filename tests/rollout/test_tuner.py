"""The tuner's decisions, over a stand-in for its Node."""

import pytest
import yaml

from nodetune.cluster import manifests
from nodetune.errors import InputError, NodetuneError
from nodetune.model.changes import Reboot
from nodetune.model.node_labels import MANAGED_LABEL, PROFILE_LABEL, STARTUP_TAINT
from nodetune.report.outcome import Outcome
from nodetune.rollout.cluster import ClusterNode
from nodetune.rollout.pods import PodInfo
from nodetune.rollout.tuner import Tuner


class StandInCluster:
    def __init__(self, folder):
        self.labels, self.taints = {PROFILE_LABEL: "training"}, [STARTUP_TAINT]
        self.pods = [PodInfo("kube-system", "cni", 100, owner="DaemonSet")]
        self.attached, self.outcome, self.runs = True, Outcome(), []
        self.tuner = Tuner(self, "a", folder, self.converge, lambda: self.attached, print)

    def converge(self, wanted):
        assert MANAGED_LABEL in self.labels
        self.runs.append(wanted)
        return self.outcome

    def node(self, name):
        taints = [{"key": key} for key in self.taints]
        return ClusterNode({"metadata": {"labels": {**self.labels}}, "spec": {"taints": taints}})

    def list_pods(self, name):
        return self.pods

    def label(self, name, key, value):
        self.labels = {k: v for k, v in {**self.labels, key: value}.items() if v is not None}

    def remove_taint(self, name, key):
        self.taints.remove(key)


@pytest.fixture
def cluster(tmp_path):
    return StandInCluster(tmp_path)


def test_the_taint_stays_until_the_agent_has_attached(cluster):
    cluster.attached = False
    cluster.tuner.reconcile()
    assert cluster.taints == [STARTUP_TAINT]
    cluster.attached = True
    cluster.tuner.reconcile()
    assert (cluster.taints, len(cluster.runs)) == ([], 1)


def test_the_taint_stays_on_a_node_that_failed(cluster):
    cluster.outcome = Outcome(error=NodetuneError("preflight failed"))
    cluster.tuner.reconcile()
    assert cluster.taints == [STARTUP_TAINT]


@pytest.mark.parametrize(
    ("tainted", "owner", "drained"),
    [(True, "DaemonSet", True), (True, "ReplicaSet", False), (False, "DaemonSet", False)],
)
def test_only_a_closed_node_with_no_user_pod_counts_as_drained(cluster, tainted, owner, drained):
    cluster.taints, cluster.pods = [STARTUP_TAINT] * tainted, [PodInfo("a", "b", 1, owner=owner)]
    cluster.tuner.reconcile()
    assert cluster.runs[0].drained == drained


def test_an_edited_profile_is_applied_and_a_bad_one_changes_nothing(cluster, tmp_path):
    cluster.taints = []
    for text in ("cpus.housekeeping_cores = 2",) * 2 + ("cpus.housekeeping_cores = 3",):
        (tmp_path / "training.toml").write_text(text)
        cluster.tuner.reconcile()
    (tmp_path / "training.toml").write_text("cpus.houskeeping = 1")
    with pytest.raises(NodetuneError, match="houskeeping"):
        cluster.tuner.reconcile()
    assert [run.profile.cpus.housekeeping_cores for run in cluster.runs] == [2, 3]


@pytest.mark.parametrize("pending", [[], [Reboot("arguments")]], ids=["complete", "pending"])
def test_without_its_label_a_node_is_rolled_back_and_kept_until_that_is_done(cluster, pending):
    cluster.tuner.reconcile()
    cluster.label("a", PROFILE_LABEL, None)
    cluster.outcome = Outcome(pending=pending)
    cluster.tuner.reconcile()
    assert (cluster.runs[-1].profile, MANAGED_LABEL in cluster.labels) == (None, bool(pending))


def test_a_node_that_was_never_labelled_is_left_alone(cluster):
    cluster.labels = {}
    cluster.tuner.reconcile()
    assert cluster.runs == []


def test_the_config_map_holds_each_profile_with_what_it_extends(tmp_path):
    texts = {
        "base.toml": "# «é» {{ x }}\nextends = 'training'\n",
        "a.toml": "extends = 'base.toml'",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    objects = yaml.safe_load_all(manifests.tuner("i", "n", [tmp_path / name for name in texts]))
    assert [found["data"] for found in objects if found["kind"] == "ConfigMap"] == [texts]
    with pytest.raises(InputError, match="would lack"):
        manifests.tuner("i", "n", [tmp_path / "a.toml"])
