"""kubeadm's layout, which is also assumed for a unit that no other flavour knows."""

from nodetune.model.snapshot import Snapshot
from nodetune.node.kubelet.flavour import Flavour


class Kubeadm(Flavour):
    name = "kubeadm"
    join_sets_static_pod_path = True

    def detect(self, snapshot: Snapshot) -> bool:
        return True
