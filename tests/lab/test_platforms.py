"""Nodes other than Debian 13 laid out by kubeadm."""

from tests.lab import nodeadm_layout
from tests.lab.node import FINGERPRINT, statuses
from tests.lab.saved_states import STOCK


def test_debian_12_is_tuned_and_verified_without_nri(start):
    lab = start(release="bookworm")
    print(lab.run("uname -r; containerd --version; systemctl --version | head -1"))
    lab.nodetune("apply", "--reboot", "--yes")
    checks = statuses(lab.nodetune("verify"))
    assert checks["agent_is_attached_over_nri"] == "skip"
    assert checks["busy_isolated_cpus_take_no_ticks"] == "pass"
    assert checks["critical_pod_wins_the_cpu_from_batch"] == "pass"
    assert "ordering is not guaranteed" in str(lab.nodetune("status")["notes"])


def test_a_node_laid_out_as_nodeadm_does_it_is_tuned_and_verified(start):
    lab = start(STOCK)
    lab.write(nodeadm_layout.FILES)
    lab.run(f"set -e; cd /; {nodeadm_layout.SCRIPT}")
    lab.reboot()
    lab.wait_for_kubelet()
    lab.run("systemctl is-system-running --wait")
    untuned = lab.run(FINGERPRINT)

    assert lab.nodetune("apply", "--reboot", "--yes")["changes"][-1] == "reboot"
    assert lab.run("cat /sys/fs/cgroup/runtime.slice/cpuset.cpus.effective") == "0-1\n"
    checks = statuses(lab.nodetune("verify", "--quick"))
    assert checks["agent_attached_before_the_kubelet_started"] == "pass"
    assert checks["kubelet_runs_the_static_cpu_manager"] == "pass"
    assert lab.nodetune("apply", "--dry")["state"] == "unchanged"

    lab.nodetune("rollback", "--yes", expect=3)
    assert lab.run(FINGERPRINT) == untuned
