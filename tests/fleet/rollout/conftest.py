import pytest

from nodetune.fleet import bundle, interrupt
from nodetune.fleet.rollout import batches, drain
from tests.stand_ins.cluster import StandInCluster, StandInRemote
from tests.stand_ins.node import StandInNode


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    cluster = StandInCluster()
    cluster.unhealthy = set()
    monkeypatch.setattr(batches, "Cluster", lambda kubeconfig, context: cluster)
    monkeypatch.setattr(drain, "POLL_S", 0)
    monkeypatch.setattr(bundle, "zipapp", lambda: b"program")
    for name in "abc":
        node = StandInNode(tmp_path / name)
        node.write("/var/lib/kubelet/kubeadm-flags.env", "KUBELET_KUBEADM_ARGS=--kubeconfig=/k\n")
        StandInRemote(name, node, cluster)
    yield cluster
    interrupt.requested.clear()
