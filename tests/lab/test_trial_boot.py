"""A trial boot must prove the node useful. The tests are steps, in order, on one node."""

import json

import pytest

from tests.lab.node import BOOT_ID
from tests.lab.saved_states import TUNED

COUNTER, CONFIG = "/boot/grub/nodetune.env", "/boot/grub/grub.cfg"
JOURNAL = "journalctl -o short-monotonic -u nodetune-confirm -u 'nodetune-trial*' || true"
HARMLESS = 'kernel.args = ["loglevel=3"]'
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
    return boot(TUNED)


def test_a_dry_run_names_an_argument_that_only_grub_cfg_has(lab):
    lab.run(f"sed -i 's/ quiet/ quiet iommu=pt/' {CONFIG}")
    error = lab.nodetune("apply", "--dry", *lab.profile(HARMLESS), expect=1)["error"]
    lab.run(f"sed -i 's/ quiet iommu=pt/ quiet/' {CONFIG}")
    assert "would drop iommu=... in" in error


def test_a_node_that_boots_and_has_no_network_falls_back_by_itself(lab):
    """test_connector.py has one that starts no container, and test_matrix.py one that panics."""
    argument = "module_blacklist=virtio_net"
    profile = lab.profile(f'kernel.args = ["{argument}"]')
    error = lab.nodetune("apply", *profile, "--reboot", "--yes", expect=1)["error"]
    assert "the IPv4 default route is gone" in error.partition("back on the old ones: ")[2]
    running = lab.run("cat /proc/cmdline").split()
    assert ("nodetune.fallback" in running, argument in running) == (True, False)


def test_a_good_trial_waits_out_its_api_server_and_is_then_kept(lab):
    lab.nodetune("apply", *lab.profile(HARMLESS), "--yes", expect=3)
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
    assert "loglevel=3" in lab.run("cat /proc/cmdline")
    left = lab.run("ls /boot/grub /var/lib/nodetune; ctr -n k8s.io containers list --quiet").split()
    assert {"nodetune.env", "custom.cfg", "trial.json", "nodetune-trial"}.isdisjoint(left)


def test_a_node_that_has_no_image_yet_can_start_its_container(lab):
    lab.run("ctr -n k8s.io images rm $(ctr -n k8s.io images list --quiet)")
    lab.run("python3", START_A_CONTAINER)
    assert lab.run("ctr -n k8s.io containers list --quiet") == ""
