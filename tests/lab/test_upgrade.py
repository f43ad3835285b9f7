"""A node that an earlier release tuned. For each release, the tests are steps on one node."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.node import FINGERPRINT, GPU, manifest, statuses

RELEASES = ("91e23f0", "fa8ce68")
CHECKOUT = Path(__file__).parents[2]
UNDISTURBED = """
cat /proc/sys/kernel/random/boot_id; systemctl show -p InvocationID kubelet containerd
ls /run/containerd/io.containerd.runtime.v2.task/k8s.io
"""


@pytest.fixture(scope="module")
def untuned(lab):
    return lab.run(FINGERPRINT)


@pytest.fixture(scope="module", params=RELEASES)
def pods(lab, untuned, tmp_path_factory, request):
    """Tunes the node with the release, and returns the cgroups of the pods that then start."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", request.param], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks the commit {request.param}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    # An install would have left the libraries for the release's zipapp there.
    shutil.copytree(CHECKOUT / "build", folder / "build")
    # Its own metadata hides our entry points, which name modules that it may lack.
    metadata = folder / "src/nodetune-0.1.0.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Name: nodetune\nVersion: 0.1.0\n")
    lab.log_out()
    subprocess.run(
        [sys.executable, "-m", "nodetune.cli", "apply", lab.inventory, "--reboot", "--yes"],
        env={**os.environ, "PYTHONPATH": str(folder / "src")},
        check=True,
    )
    if not lab.run("pgrep -f 'python3 /run/[d]evice-plugin' || true"):
        lab.start_device_plugin()
    started = [manifest("batch", tier="batch"), manifest("trainer", tier="critical", resources=GPU)]
    return dict(zip(["batch", "trainer"], lab.start_pods(*started), strict=True))


def test_it_takes_this_release_with_no_reboot_and_no_restart_of_the_kubelet(lab, pods):
    before = lab.run(UNDISTURBED), [lab.setting(pod) for pod in pods.values()]
    assert lab.nodetune("apply", "--dry", expect=3)["cost"] == "nothing"
    result = lab.nodetune("apply", "--yes")
    assert "write /usr/local/bin/nodetune-node" in result["changes"]
    assert (lab.run(UNDISTURBED), [lab.setting(pod) for pod in pods.values()]) == before
    assert lab.nodetune("apply", "--yes")["state"] == "unchanged"


def test_it_verifies(lab, pods):
    lab.remove_pods()
    assert "pass" in statuses(lab.nodetune("verify", "--quick")).values()


def test_it_rolls_back_byte_for_byte_although_its_files_are_damaged(lab, untuned, pods):
    [batch] = lab.start_pods(manifest("batch", tier="batch"))
    assert lab.setting(batch) == "idle"
    lab.run(
        "truncate -s 20 /etc/nodetune/plan.json /var/lib/nodetune/ledger.json "
        "/run/nodetune/holder.json /run/nodetune-agent/*.json; "
        "truncate -s 9000 /usr/local/bin/nodetune-node"
    )
    # The reboot is left out, so the next release finds the kernel arguments in force.
    [pending] = lab.nodetune("rollback", "--yes", expect=3)["pending"]
    assert pending.startswith("reboot")
    assert lab.setting(batch) != "idle"
    lab.remove_pods()
    assert lab.run(FINGERPRINT) == untuned
    assert lab.run("ls /var/lib | grep nodetune || true") == ""
