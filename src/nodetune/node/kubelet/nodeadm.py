"""Amazon EKS, where nodeadm writes the kubelet's and containerd's files anew at each boot."""

from nodetune.node.kubelet.flavour import KUBELET, Flavour


class Nodeadm(Flavour):
    name = "nodeadm"
    drop_ins = "/etc/kubernetes/kubelet/config.json.d"
    args_variable = "NODEADM_KUBELET_ARGS"
    args_files = (*Flavour.args_files, "/etc/eks/kubelet/environment")
    # nodeadm starts the runtime and the kubelet itself, late in the boot.
    agent_wanted_by = KUBELET
    apply_unit_ordering = ("After=nodeadm-config.service", "Before=nodeadm-run.service")
    rewrites_runtime_config = True
