"""Kubespray, whose unit takes the kubelet's flags from /etc/kubernetes/kubelet.env."""

from nodetune.node.kubelet.flavour import Flavour
from nodetune.node.linux.service import Service


class Kubespray(Flavour):
    name = "kubespray"
    args_variable = "KUBELET_ARGS"
    args_files = ("/etc/kubernetes/kubelet.env",)
    join_sets_static_pod_path = True

    def runs(self, service: Service) -> bool:
        return self.args_files[0] in service.environment_files and super().runs(service)
