"""Turns the lab's root into one laid out as EKS's nodeadm does it, with a stand-in for nodeadm."""

from pathlib import Path

import yaml

from tests.stand_ins import nodeadm

UNITS = "/etc/systemd/system"
NODEADM = "[Service]\nType=oneshot\nExecStart=python3 -B /opt/nodeadm/nodeadm.py {}\n"
AT_BOOT = "[Install]\nWantedBy=multi-user.target\n"
FILES = {
    "/opt/nodeadm/nodeadm.py": Path(nodeadm.__file__).read_text(),
    nodeadm.USER_DATA: nodeadm.node_config(),
    f"{UNITS}/nodeadm-config.service": NODEADM.format(nodeadm.CONFIG_PASS) + AT_BOOT,
    f"{UNITS}/nodeadm-run.service": "[Unit]\nAfter=nodeadm-config.service multi-user.target\n"
    + NODEADM.format(nodeadm.RUN_PASS)
    + AT_BOOT,
    f"{UNITS}/runtime.slice": "[Unit]\nBefore=slices.target\n",
    f"{UNITS}/containerd.service.d/slice.conf": "[Service]\nSlice=runtime.slice\n",
    f"{UNITS}/kubelet.service": "[Unit]\nAfter=containerd.service\nWants=containerd.service\n"
    "[Service]\nSlice=runtime.slice\nEnvironmentFile=/etc/eks/kubelet/environment\n"
    "ExecStart=/usr/bin/kubelet $NODEADM_KUBELET_ARGS\nRestart=on-failure\nRestartSec=5\n",
    **{
        f"/opt/nodeadm/yaml/{path.name}": path.read_text()
        for path in Path(yaml.__file__).parent.glob("*.py")
    },
}
# Run in the root, once it has the files.
SCRIPT = """
wants=etc/systemd/system/multi-user.target.wants
rm -r $wants/kubelet.service $wants/containerd.service usr/lib/systemd/system/kubelet.service*
cp etc/containerd/config.toml opt/nodeadm/containerd.toml; mkdir -p etc/eks/nodeadm.d
cp var/lib/kubelet/config.yaml opt/nodeadm/kubelet.yaml
ln -s ../nodeadm-config.service ../nodeadm-run.service $wants
"""
