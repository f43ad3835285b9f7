"""A trial boot must prove the node useful. The tests are steps, in order, on one node."""

import json

import pytest

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"
COUNTER, CONFIG = "/boot/grub/nodetune.env", "/boot/grub/grub.cfg"
JOURNAL = "journalctl -o short-monotonic -u nodetune-confirm -u 'nodetune-trial*' || true"
API_PORT = 6443
KUBECONFIG = {
    "apiVersion": "v1",
    "kind": "Config",
    "clusters": [{"name": "lab", "cluster": {"server": f"http://127.0.0.1:{API_PORT}"}}],
    "contexts": [{"name": "lab", "context": {"cluster": "lab"}}],
    "current-context": "lab",
}
START_A_CONTAINER = """
import sys
sys.path.insert(0, "/usr/local/bin/nodetune-node")
from nodetune.node.apply.local.this_node import read_this_node
from nodetune.node.apply.trial import container
container.start(read_this_node().runtime)
"""


@pytest.fixture(scope="module")
def lab(boot):
    return boot(sockets=1)


def test_a_dry_run_names_an_argument_that_only_grub_cfg_has(lab):
    lab.run(f"sed -i 's/ quiet/ quiet iommu=pt/' {CONFIG}")
    error = lab.nodetune("apply", "--dry", expect=1)["error"]
    lab.run(f"sed -i 's/ quiet iommu=pt/ quiet/' {CONFIG}")
    assert "would drop iommu=... in" in error


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("module_blacklist=virtio_net", "the IPv4 default route is gone"),
        ("sysctl.user.max_pid_namespaces=0", "the runtime starts no container"),
    ],
    ids=["network", "containers"],
)
def test_a_node_that_boots_and_is_useless_falls_back_by_itself(lab, argument, cause):
    profile = lab.profile(f'kernel.args = ["{argument}"]')
    error = lab.nodetune("apply", *profile, "--reboot", "--yes", expect=1)["error"]
    print(error)
    assert "back on the old ones" in error
    assert cause in error
    running = lab.run("cat /proc/cmdline").split()
    assert ("nodetune.fallback" in running, argument in running) == (True, False)


def test_a_good_trial_waits_out_its_api_server_and_is_then_kept(lab):
    lab.nodetune("apply", *lab.profile("kernel.args = []"), "--yes", expect=3)
    flags = "KUBELET_KUBEADM_ARGS=--kubeconfig=/etc/kubernetes/kubelet.conf\n"
    lab.write({"/etc/kubernetes/kubelet.conf": json.dumps(KUBECONFIG)})
    lab.write({"/var/lib/kubelet/kubeadm-flags.env": flags})
    lab.reboot()
    boot_id = lab.run(BOOT_ID)
    try:
        lab.run("systemctl is-system-running --wait")
        lab.wait_for("journalctl -b -u nodetune-trial.service | grep 'API server does not answer'")
        lab.run(f"test -e {COUNTER}")
        # A stand-in for the API server: any answer but an error of its own counts.
        lab.run(f"mkdir /run/api; systemd-run busybox httpd -f -p 127.0.0.1:{API_PORT} -h /run/api")
        lab.wait_for("! systemctl is-active nodetune-trial.service")
    finally:
        print(lab.run(JOURNAL))
    assert lab.run(BOOT_ID) == boot_id
    assert "isolcpus=" in lab.run("cat /proc/cmdline")
    left = lab.run("ls /boot/grub /var/lib/nodetune; ctr -n k8s.io containers list --quiet").split()
    assert {"nodetune.env", "custom.cfg", "trial.json", "nodetune-trial"}.isdisjoint(left)


def test_a_node_that_has_no_image_yet_can_start_its_container(lab):
    lab.run("ctr -n k8s.io images rm $(ctr -n k8s.io images list --quiet)")
    lab.run("python3", START_A_CONTAINER)
    assert lab.run("ctr -n k8s.io containers list --quiet") == ""
