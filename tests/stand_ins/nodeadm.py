"""A stand-in for EKS's nodeadm, run on a lab node: the same files, and the same units."""

import glob
import json
import subprocess
import sys
from pathlib import Path

import yaml

ROOT = "/etc/kubernetes/kubelet"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def configure(specs):
    config = yaml.safe_load(Path("/var/lib/kubelet/config.yaml").read_text())
    del config["staticPodPath"]
    config["kubeReserved"] = {"cpu": "80m", "memory": "100Mi"}
    config["kubeReservedCgroup"], config["systemReservedCgroup"] = "/runtime", "/system"
    write(f"{ROOT}/config.json", json.dumps(config, indent=4))
    flags = [flag for spec in specs for flag in spec.get("kubelet", {}).get("flags", [])]
    arguments = " ".join([f"--config={ROOT}/config.json", *flags])
    write("/etc/eks/kubelet/environment", f"NODEADM_KUBELET_ARGS={arguments}")
    extra = "".join(spec.get("containerd", {}).get("config", "") for spec in specs)
    write("/etc/containerd/config.toml", Path("/opt/nodeadm/containerd.toml").read_text() + extra)


if __name__ == "__main__":
    drop_ins = sorted(glob.glob("/etc/eks/nodeadm.d/*.yaml")) if sys.argv[1] == "run" else []
    configure([yaml.safe_load(Path(path).read_text())["spec"] for path in drop_ins])
    for unit in ("containerd", "kubelet") if sys.argv[1] == "run" else ():
        subprocess.run(["systemctl", "restart", unit], check=True)
