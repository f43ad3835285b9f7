"""Nodes other than Debian 13 laid out by kubeadm."""

from pathlib import Path

import yaml

from tests.lab.node import FINGERPRINT

UNITS = "/etc/systemd/system"
NODEADM = "[Service]\nType=oneshot\nExecStart=python3 -B /opt/nodeadm/nodeadm.py {}\n"
AT_BOOT = "[Install]\nWantedBy=multi-user.target\n"
NODEADM_FILES = {
    "/opt/nodeadm/nodeadm.py": (Path(__file__).parents[1] / "stand_ins/nodeadm.py").read_text(),
    f"{UNITS}/nodeadm-config.service": NODEADM.format("config") + AT_BOOT,
    f"{UNITS}/nodeadm-run.service": "[Unit]\nAfter=nodeadm-config.service multi-user.target\n"
    + NODEADM.format("run")
    + AT_BOOT,
    f"{UNITS}/runtime.slice": "[Unit]\nBefore=slices.target\n",
    f"{UNITS}/containerd.service.d/slice.conf": "[Service]\nSlice=runtime.slice\n",
    f"{UNITS}/kubelet.service": "[Unit]\nAfter=containerd.service\nWants=containerd.service\n"
    "[Service]\nSlice=runtime.slice\nEnvironmentFile=/etc/eks/kubelet/environment\n"
    "ExecStart=/usr/bin/kubelet $NODEADM_KUBELET_ARGS\nRestart=on-failure\nRestartSec=5\n",
}


def statuses(result):
    return {check["id"]: check["status"] for check in result["checks"]}


def test_debian_12_is_tuned_and_verified_without_nri(boot):
    lab = boot(release="bookworm", sockets=1)
    print(lab.run("uname -r; containerd --version; systemctl --version | head -1"))
    lab.nodetune("apply", "--reboot", "--yes")
    checks = statuses(lab.nodetune("verify"))
    assert checks["agent_is_attached_over_nri"] == "skip"
    assert checks["busy_isolated_cpus_take_no_ticks"] == "pass"
    assert checks["critical_pod_wins_the_cpu_from_batch"] == "pass"
    assert "ordering is not guaranteed" in str(lab.nodetune("status")["notes"])
    lab.down()


def test_case_20_a_node_laid_out_as_nodeadm_does_it_is_tuned_and_verified(boot):
    lab = boot(sockets=1)
    library = {
        f"/opt/nodeadm/yaml/{p.name}": p.read_text()
        for p in Path(yaml.__file__).parent.glob("*.py")
    }
    lab.run("systemctl disable kubelet containerd; rm -r /usr/lib/systemd/system/kubelet.service*")
    lab.write({**NODEADM_FILES, **library})
    lab.run(
        "cp /etc/containerd/config.toml /opt/nodeadm/containerd.toml; mkdir -p /etc/eks/nodeadm.d"
    )
    lab.run("systemctl enable nodeadm-config nodeadm-run")
    lab.reboot()
    lab.wait_for_kubelet()
    lab.run("systemctl is-system-running --wait")
    untuned = lab.run(FINGERPRINT)

    assert lab.nodetune("apply", "--reboot", "--yes")["changes"][-1] == "reboot"
    assert lab.run("cat /sys/fs/cgroup/runtime.slice/cpuset.cpus.effective") == "0-1\n"
    checks = statuses(lab.nodetune("verify"))
    assert checks["agent_attached_before_the_kubelet_started"] == "pass"
    assert checks["guaranteed_pod_has_exclusive_cores"] == "pass"
    assert lab.nodetune("apply", "--dry")["state"] == "unchanged"

    lab.nodetune("rollback", "--reboot", "--yes")
    assert lab.run(FINGERPRINT) == untuned
