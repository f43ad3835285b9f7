"""Preflight and the host's slices on real systemd. The tests are steps, in order, on one node."""

import pytest

from nodetune.lab.access import HOST
from tests.lab.node import FINGERPRINT, SPIN

CTR = "ctr -n k8s.io"
UNITS = "/etc/systemd/system"
CPUS = 'cpus.housekeeping = "0-1"\n'
MISTAKES = """
[kernel]
modules = ["br_netfilter"]
sysctls = {"net.bridge.bridge-nf-call-arptables" = 0, "vm.swapiness" = 1, "fs.file-nr" = 1}
"""


@pytest.fixture(scope="module")
def untuned(lab):
    consenting = {**lab.connection(), "nodetune_allow_restarts": True}
    lab.inventory.write_text(f"lab = [({HOST!r}, {consenting!r})]\n")
    lab.write({f"{UNITS}/storage.slice": "[Slice]\nAllowedCPUs=1\n"})
    lab.run("systemd-run --unit=client --slice=storage.slice sleep infinity")
    return lab.run(FINGERPRINT)


def run_container(lab, name):
    """By a runtime that nodetune does not know by its scopes' names."""
    cgroup = f"--runc-systemd-cgroup --cgroup system.slice:site:{name}"
    lab.run(f"{CTR} run -d {cgroup} localhost/busybox:lab {name} sleep 9999")


def cpus_of(lab, *cgroups):
    files = (f"/sys/fs/cgroup/{cgroup}/cpuset.cpus.effective" for cgroup in cgroups)
    return lab.run(f"cat {' '.join(files)}").split()


def test_a_dry_run_refuses_a_missing_module(lab):
    profile = lab.profile('kernel.modules = ["nvidia-peermem"]')
    error = lab.nodetune("apply", "--dry", *profile, expect=1)["error"]
    assert "nvidia-peermem cannot be loaded" in error


def test_a_dry_run_refuses_sysctls_a_cpuset_and_a_load_that_do_not_fit(lab):
    lab.run("systemd-run --unit=pinned -p AllowedCPUs=2-3 sleep infinity")
    lab.run(f"systemd-run --unit=busy sh -c '({SPIN}) & {SPIN}'")
    try:
        error = lab.nodetune("apply", "--dry", *lab.profile(CPUS + MISTAKES), expect=1)["error"]
    finally:
        lab.run("systemctl stop pinned busy")
    print(error)
    assert "pinned.service has the CPUs 2-3" in error
    assert "(busy.service" in error
    assert "over half of the housekeeping CPUs 0-1" in error
    assert "vm.swapiness" in error
    assert "file-nr is read-only" in error
    assert "arptables" not in error


def test_a_slice_keeps_its_cpuset_and_containers_keep_every_cpu(lab, untuned):
    run_container(lab, "early")
    result = lab.nodetune("apply", "--yes", *lab.profile(CPUS), expect=3)
    assert result["pending"] == ["reboot to load the kernel arguments"]
    lab.run("systemctl daemon-reload; systemd-run --unit=late sleep infinity")
    run_container(lab, "late")
    units = ("site-early.scope", "site-late.scope", "ssh.service", "late.service")
    found = cpus_of(lab, "storage.slice", *(f"system.slice/{unit}" for unit in units))
    assert found == ["1", "0-3", "0-3", "0-1", "0-1"]
    assert lab.nodetune("apply", "--dry", *lab.profile(CPUS), expect=3)["changes"] == []


def test_it_rolls_back_byte_for_byte(lab, untuned):
    lab.nodetune("rollback", "--yes")
    assert lab.run(FINGERPRINT) == untuned
    units = ("storage.slice", "system.slice/ssh.service", "system.slice/late.service", "init.scope")
    assert cpus_of(lab, *units) == ["1", "0-3", "0-3", "0-3"]
