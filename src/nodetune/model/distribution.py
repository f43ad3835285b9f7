"""Who runs the kubelet on a node, which decides where its settings go."""

from __future__ import annotations

from dataclasses import dataclass

from nodetune.model import paths
from nodetune.model.service import Service
from nodetune.model.snapshot import Snapshot

KUBELET = "kubelet.service"
KUBELET_DROP_INS = "/etc/kubernetes/kubelet.conf.d"
NODEADM_ARGS = "NODEADM_KUBELET_ARGS"
AKS_FLAGS = "KUBELET_FLAGS"
RANCHER_UNITS = {
    "k3s-agent.service": "k3s",
    "k3s.service": "k3s",
    "rke2-agent.service": "rke2",
    "rke2-server.service": "rke2",
}


@dataclass(frozen=True)
class Distribution:
    name: str = "kubeadm"  # or "nodeadm", "aks", "gke", "k3s", "rke2"
    unit: str = KUBELET
    drop_ins: str = KUBELET_DROP_INS
    args_variable: str = "KUBELET_EXTRA_ARGS"

    @classmethod
    def read(cls, snapshot: Snapshot) -> Distribution:
        # RKE2 installs both of its units, and any of them can stand beside an unused kubelet's.
        for link in (paths.invocation_link, paths.enabling_link):
            for unit, name in RANCHER_UNITS.items():
                if link(unit) in snapshot.links:
                    return cls(name, unit, f"/var/lib/rancher/{name}/agent/etc/kubelet.conf.d")
        service = Service.read(snapshot, KUBELET)
        if service is None:
            return cls()
        if service.expands(NODEADM_ARGS):
            return cls("nodeadm", KUBELET, "/etc/kubernetes/kubelet/config.json.d", NODEADM_ARGS)
        if service.expands(AKS_FLAGS):
            return cls("aks", args_variable=AKS_FLAGS)
        return cls("gke") if service.exec_start.startswith("/home/kubernetes/") else cls()

    @property
    def embeds_runtime(self) -> bool:
        """One unit runs containerd and the kubelet, so nothing can be ordered between them."""
        return self.name in RANCHER_UNITS.values()

    @property
    def embedded_runtime_config(self) -> str:
        return f"/var/lib/rancher/{self.name}/agent/etc/containerd/config.toml"

    @property
    def rancher_configs(self) -> list[str]:
        config = f"/etc/rancher/{self.name}/config.yaml"
        return [config, f"{config}.d/*.yaml", f"{config}.d/*.yml"]
