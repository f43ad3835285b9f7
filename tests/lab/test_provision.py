"""deploys/provision.py on a node without a kubelet. The tests are steps, in order, on one node.

The lab reaches no network, so its own kubelet is packed into a stand-in for Kubernetes' repository.
"""

import pytest

from tests.lab.node import BOOT_ID
from tests.lab.saved_states import STOCK

REPACK_THE_KUBELET = r"""
set -e
systemctl disable --now kubelet
mkdir -p /srv/apt /root/kubeadm/DEBIAN /root/kubelet/DEBIAN
owned="/usr/bin/kubelet /usr/lib/systemd/system/kubelet.service* /etc/default/kubelet"
cp -a --parents $owned /var/lib/kubelet/config.yaml /root/kubelet
rm -r $owned /var/lib/kubelet
systemctl daemon-reload
cd /srv/apt
for name in kubelet kubeadm; do
    printf 'Package: %s\nVersion: 1.34\nArchitecture: all\nMaintainer: lab\nDescription: lab\n' \
        $name > /root/$name/DEBIAN/control
    dpkg-deb -Znone --build /root/$name $name.deb
    cat /root/$name/DEBIAN/control
    printf 'Filename: ./%s\nSize: %s\nSHA256: %s\n\n' \
        $name.deb $(stat -c %s $name.deb) $(sha256sum $name.deb | cut -c -64)
done | grep -v ^dpkg-deb > Packages
sed -i '1a oom_score = -500  # the site chose this' /etc/containerd/config.toml
rm -f /etc/apt/sources.list /etc/apt/sources.list.d/*
"""
DATA = (
    "--data=kubernetes_apt_source=deb [trusted=yes] file:/srv/apt ./",
    "--data=sandbox_image=localhost/busybox:lab",
)
FILES = "find /etc/apt /etc/containerd /var/lib/dpkg/status -type f | sort | xargs md5sum"


@pytest.fixture(scope="module")
def lab(boot):
    node = boot(STOCK)
    node.run("sh", REPACK_THE_KUBELET)
    return node


def provision(lab, expect=0):
    lab.log_out()
    done = lab.tool("pyinfra", "-y", *DATA, lab.inventory, "deploys/provision.py")
    assert done.returncode == expect, done.stderr
    return done.stderr


def test_a_host_that_runs_a_container_is_refused_untouched(lab):
    before = lab.run(FILES)
    lab.run("ctr -n k8s.io images export - localhost/busybox:lab | ctr images import -")
    lab.run("ctr run --detach --null-io localhost/busybox:lab job sleep 3600")
    assert "it runs the container job" in provision(lab, expect=1)
    assert lab.run(FILES) == before
    lab.run("ctr tasks delete --force job && ctr containers delete job")


def test_one_run_installs_the_kubelet_tunes_and_reboots(lab):
    boot = lab.run(BOOT_ID)
    provision(lab)
    assert lab.run(BOOT_ID) != boot
    lab.wait_for("systemctl is-system-running | grep -E 'running|degraded'")
    lab.wait_for_kubelet()
    assert lab.nodetune("status")["state"] == "tuned"
    assert "oom_score = -500  # the site" in lab.run("cat /etc/containerd/config.toml")
    lab.nodetune("verify", "--quick")


def test_a_second_run_changes_nothing(lab):
    boot = lab.run(BOOT_ID)
    assert "] Success" not in provision(lab)
    assert lab.run(BOOT_ID) == boot
