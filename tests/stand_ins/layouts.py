"""Stand-ins for the files that k3s's, RKE2's and Kubespray's installers leave on a node."""

import shutil

from nodetune.model import paths

HEADER = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
KUBESPRAY_ENV = "/etc/kubernetes/kubelet.env"
_USR = "/usr/lib/systemd/system"


def _without_kubeadm(node):
    node.stop("kubelet.service")
    node.path(f"{_USR}/kubelet.service").unlink()
    shutil.rmtree(node.path(f"{_USR}/kubelet.service.d"))
    shutil.rmtree(node.path("/var/lib/kubelet"))
    node.path("/etc/default/kubelet").unlink()


def _rancher(node, name, units, enabled):
    _without_kubeadm(node)
    node.stop("containerd.service")
    node.path(f"{_USR}/containerd.service").unlink()
    node.write(f"/usr/local/bin/{name}", f"\0v1.33.1+{name}1\0")
    node.facts |= {"nri": "on", "kubelet_version": f"{name} version v1.33.1+{name}1"}
    for path, lines in units.items():
        optional = "EnvironmentFile=-/etc/default/%N\nEnvironmentFile=-/etc/sysconfig/%N"
        node.write(path, f"[Service]\nType=notify\n{optional}\n{lines}")
    if enabled:
        node.path(paths.enabling_link(enabled.rpartition("/")[2])).symlink_to(enabled)


def k3s(node, *arguments, enabled=True):
    unit = "/etc/systemd/system/k3s.service"
    quoted = "".join(f"\t'{argument}' \\\n" for argument in arguments)
    lines = (
        f"EnvironmentFile=-{unit}.env\nExecStart=/usr/local/bin/k3s \\\n    server \\\n{quoted}\n"
    )
    _rancher(node, "k3s", {unit: lines}, enabled and unit)


def rke2(node, enabled=True):
    folder = "/usr/local/lib/systemd/system"
    lines = f"EnvironmentFile=-{folder}/%N.env\nExecStart=/usr/local/bin/rke2 "
    units = {f"{folder}/rke2-{role}.service": lines + role for role in ("server", "agent")}
    _rancher(node, "rke2", units, enabled and f"{folder}/rke2-server.service")


def kubespray(node):
    _without_kubeadm(node)
    names = "KUBE_LOG_LEVEL KUBELET_API_SERVER KUBELET_ADDRESS KUBELET_ARGS KUBELET_CLOUDPROVIDER"
    variables = "".join(f" \\\n\t\t${name}" for name in names.split())
    node.write(
        "/etc/systemd/system/kubelet.service",
        f"[Service]\nEnvironmentFile=-{KUBESPRAY_ENV}\nExecStart=/usr/local/bin/kubelet{variables}\n",
    )
    node.write(
        KUBESPRAY_ENV,
        'KUBE_LOG_LEVEL="--v=2"\nKUBELET_ADDRESS="--node-ip=192.0.2.1"\n\n'
        'KUBELET_ARGS="--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\\n'
        "--config=/etc/kubernetes/kubelet-config.yaml \\\n"
        "--kubeconfig=/etc/kubernetes/kubelet.conf \\\n"
        '--runtime-cgroups=/system.slice/containerd.service \\\n  "\n'
        'KUBELET_CLOUDPROVIDER=""\n\nPATH=/usr/local/bin:/usr/bin\n',
    )
    config = "staticPodPath: /etc/kubernetes/manifests\nkubeReservedCgroup: /kube.slice\n"
    node.write("/etc/kubernetes/kubelet-config.yaml", HEADER + config)
    node.write("/usr/local/bin/kubelet", "\0v1.33.1\0")
