"""The tuner's decisions, over a stand-in for its Node."""

import pytest
import yaml

from nodetune.cluster import manifests
from nodetune.fleet.outcome import Outcome
from nodetune.fleet.rollout.cluster import ClusterNode
from nodetune.fleet.rollout.tuner import Tuner
from nodetune.model.changes import Disturbs, Reboot, Restart
from nodetune.model.errors import InputError, NodetuneError
from nodetune.model.node_labels import PROFILE_LABEL, STARTUP_TAINT
from nodetune.node.pods.work import POD, SLURM_JOB, Work, Workload
from tests.stand_ins import gpu_operator


class StandInCluster:
    def __init__(self, folder):
        self.labels, self.taints = {PROFILE_LABEL: "training"}, [STARTUP_TAINT]
        self.workloads, self.looks = [], 0
        self.attached, self.outcome, self.runs = True, Outcome(), []
        node = (self.converge, self.read_work, lambda: self.attached)
        self.tuner = Tuner(self, "a", folder, *node, print)

    def converge(self, wanted):
        self.runs.append(wanted)
        return self.outcome

    def node(self, name):
        taints = [{"key": key} for key in self.taints]
        return ClusterNode({"metadata": {"labels": {**self.labels}}, "spec": {"taints": taints}})

    def read_work(self):
        self.looks += 1
        return Work(self.workloads)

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


@pytest.mark.parametrize("disturbs", [Disturbs.SERVICE, Disturbs.CPUS])
def test_the_taint_stays_while_a_restart_is_pending_but_not_for_a_reboot(cluster, disturbs):
    cluster.workloads = [Workload(SLURM_JOB, "7", "7")]
    cluster.outcome = Outcome(pending=[Restart("kubelet", disturbs), Reboot("arguments")])
    cluster.tuner.reconcile()
    assert cluster.taints == [STARTUP_TAINT]
    cluster.workloads, cluster.outcome = [], Outcome(pending=[Reboot("arguments")])
    cluster.tuner.reconcile()
    assert cluster.taints == []


@pytest.mark.parametrize("others", [[], [STARTUP_TAINT]])
def test_the_autoscalers_start_up_taint_is_lifted_too_and_no_one_elses(cluster, others):
    prefix = gpu_operator.AUTOSCALER_STARTUP_PREFIX
    theirs = [gpu_operator.GPU_TAINT["key"], f"{prefix}cilium"]
    cluster.taints = [*theirs, f"{prefix}nodetune", *others]
    cluster.tuner.reconcile()
    assert cluster.taints == theirs


def runs_after_polls(cluster):
    for _ in range(3):
        cluster.tuner.reconcile()
    return len(cluster.runs)


def test_pending_changes_are_tried_again_as_the_work_in_their_way_ends(cluster):
    web, job = Workload(POD, "u", "web", holds_gpu=False), Workload(SLURM_JOB, "7", "7")
    restarts = [Restart("containerd", Disturbs.SERVICE), Restart("kubelet", Disturbs.CPUS)]
    cluster.taints, cluster.outcome = [], Outcome(pending=restarts)
    for runs, workloads in enumerate(([web, job], [web], []), start=1):
        cluster.workloads = workloads
        assert runs_after_polls(cluster) == runs


def test_a_node_that_only_awaits_its_reboot_is_not_polled(cluster):
    cluster.taints, cluster.outcome = [], Outcome(pending=[Reboot("arguments")])
    assert (runs_after_polls(cluster), cluster.looks) == (1, 0)


def test_an_edited_profile_is_applied_and_a_bad_one_changes_nothing(cluster, tmp_path):
    cluster.taints = []
    for text in ("cpus.housekeeping_cores = 2",) * 2 + ("cpus.housekeeping_cores = 3",):
        (tmp_path / "training.toml").write_text(text)
        cluster.tuner.reconcile()
    (tmp_path / "training.toml").write_text("cpus.houskeeping = 1")
    with pytest.raises(NodetuneError, match="houskeeping"):
        cluster.tuner.reconcile()
    assert [run.cpus.housekeeping_cores for run in cluster.runs] == [2, 3]


def test_a_mistyped_label_changes_nothing(cluster):
    cluster.tuner.reconcile()
    cluster.labels = {"nodetune.io/profil": "training"}
    cluster.tuner.reconcile()
    assert len(cluster.runs) == 1


def test_the_value_none_rolls_a_node_back_unless_a_profile_has_that_name(cluster, tmp_path):
    cluster.labels = {PROFILE_LABEL: "none"}
    (tmp_path / "none.toml").touch()
    with pytest.raises(NodetuneError, match="rename that profile"):
        cluster.tuner.reconcile()
    (tmp_path / "none.toml").unlink()
    cluster.tuner.reconcile()
    assert cluster.runs == [None]


def test_the_pod_runs_on_the_nodes_that_have_the_label():
    *_, daemons = yaml.safe_load_all(manifests.tuner("i", "n", []))
    [required] = daemons["spec"]["template"]["spec"]["affinity"]["nodeAffinity"].values()
    has_label = {"key": PROFILE_LABEL, "operator": "Exists"}
    assert required["nodeSelectorTerms"] == [{"matchExpressions": [has_label]}]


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


def test_no_profile_of_the_config_map_may_be_called_none(tmp_path):
    (tmp_path / "none.toml").write_text("extends = 'training'")
    with pytest.raises(InputError, match="orders a rollback"):
        manifests.tuner("i", "n", [tmp_path / "none.toml"])
