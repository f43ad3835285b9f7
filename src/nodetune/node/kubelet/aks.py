"""Azure Kubernetes Service, which configures the kubelet by flags."""

from nodetune.node.kubelet.flavour import Flavour


class Aks(Flavour):
    name = "aks"
    args_variable = "KUBELET_FLAGS"
    configured_by_flags = True
    rewrites_runtime_config = True
