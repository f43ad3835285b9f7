"""Google Kubernetes Engine, whose nodes keep no change."""

from nodetune.node.kubelet.flavour import Flavour
from nodetune.node.linux.service import Service


class Gke(Flavour):
    name = "gke"
    refusal = (
        "GKE builds its nodes anew and would lose any change; "
        "`nodetune plan --gke` prints the node system configuration to use"
    )

    def runs(self, service: Service) -> bool:
        return "".join(service.argv).startswith("/home/kubernetes/")
