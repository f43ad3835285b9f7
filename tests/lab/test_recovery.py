"""Runs that die, and changes that do not work. The tests are steps, in order, on one node."""

import shlex
import subprocess

import pytest

from nodetune.lab.access import HOST
from nodetune.node.apply.scheduling import TUNING_ORDER
from nodetune.node.tiers import nri_knob
from tests.lab.node import FINGERPRINT, manifest

DROP_INS = "/etc/kubernetes/kubelet.conf.d"
# Told that a step begins, it kills the node's executor once that has made its first write.
KILLER = """
import os, re, time
def ledger(path="/var/lib/nodetune/ledger.json"):
    return os.path.exists(path) and os.stat(path).st_mtime_ns
input("ready\\n")
before = ledger()
while ledger() == before:
    time.sleep(0.001)
lock = os.stat("/run/nodetune/lock").st_ino
os.kill(int(re.search(rf"WRITE (\\d+) \\S+:{lock} ", open("/proc/locks").read())[1]), 9)
"""
EXTRAS = """
first_boot = "reboot"
[kernel]
args = ["iommu=pt"]
hugepages_2m = 16
sysctls = {"vm.swappiness" = 7, "net.ipv4.tcp_rmem" = "4096 65536 1048576"}
[power]
max_wake_latency_us = 20
[kubelet]
policy_options = ["full-pcpus-only", "strict-cpu-reservation"]
"""
LATENCY = "/sys/devices/system/cpu/cpu3/power/pm_qos_resume_latency_us"
LIVE_SETTINGS = f"cat /proc/cmdline /proc/sys/vm/swappiness /proc/sys/vm/nr_hugepages {LATENCY}"


@pytest.fixture(scope="module")
def lab(boot):
    node = boot(sockets=1, syncs=True)
    node.untuned = node.run(FINGERPRINT + LIVE_SETTINGS)
    return node


def start_apply(lab, *options):
    command = [*lab.program, "apply", lab.inventory, "--yes", *options]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def reach(applying, titles):
    """Returns the first of these steps that the run begins."""
    steps = (line.strip().removeprefix(f"{HOST}: ") for line in applying.stderr)
    return next((step for step in steps if step in titles), None)


def test_a_run_killed_in_each_of_its_steps_is_finished_by_the_next(lab):
    command = [*lab.ssh_command(), f"timeout 300 python3 -c {shlex.quote(KILLER)}"]
    for step in (knob.title for knob in TUNING_ORDER):
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as killer:
            killer.stdout.readline()
            with start_apply(lab, *lab.profile(EXTRAS)) as applying:
                assert reach(applying, [step]), step
                killer.communicate(b"\n")
                applying.kill()
        assert killer.returncode == 0, step
    assert lab.nodetune("apply", "--yes", *lab.profile(EXTRAS), expect=3)["pending"] == [
        "reboot to load the kernel arguments"
    ]


def test_a_sudo_password_works_across_the_reboot(lab):
    original, data = lab.inventory.read_text(), {**lab.connection(), "_sudo_password": "se$cret'"}
    lab.run("cp -p /etc/shadow /etc/shadow- /root; chpasswd", "lab:se$cret'\n")
    lab.run("echo 'lab ALL=(ALL) PASSWD: ALL' > /etc/sudoers.d/zz")
    lab.inventory.write_text(f"lab = [({HOST!r}, {data!r})]")
    try:
        assert lab.nodetune("apply", "--reboot", "--yes", *lab.profile(EXTRAS))["changes"] == [
            "reboot"
        ]
    finally:
        lab.run("rm /etc/sudoers.d/zz; mv /root/shadow* /etc")
        lab.inventory.write_text(original)


def test_the_opt_in_knobs_are_in_force_and_verified(lab):
    line, *values = lab.run(LIVE_SETTINGS).splitlines()
    assert ("iommu=pt" in line, values) == (True, ["7", "16", "20"])
    assert '"defaultCpuSet":"2-3"' in lab.run("cat /var/lib/kubelet/cpu_manager_state")
    set_all = f"echo {{}} > {LATENCY}; sysctl vm.nr_hugepages={{}} vm.swappiness={{}}"
    lab.run(set_all.format(0, 1, 60))
    failed = lab.failed_checks("--quick")
    lab.run(set_all.format(20, 16, 7))
    assert set(failed) == {
        "huge_pages_are_reserved",
        "node_matches_its_plan",
        "power_settings_match_the_plan",
        "sysctls_match_the_plan",
    }


def test_a_run_with_nothing_to_change_costs_at_most_3_commands(lab):
    before = lab.commands_run()
    assert lab.nodetune("apply", "--reboot", "--yes", *lab.profile(EXTRAS))["state"] == "unchanged"
    assert 0 < lab.commands_run() - before <= 3


def test_a_second_run_is_refused_while_the_first_is_at_work(lab):
    other = lab.profile(EXTRAS.replace("= 20", "= 30"))
    with start_apply(lab, *other) as first:
        reach(first, ["Plan"])
        subprocess.run(["kill", "-STOP", str(first.pid)], check=True)
        try:
            error = lab.nodetune("apply", "--yes", *other, expect=1)["error"]
        finally:
            subprocess.run(["kill", "-CONT", str(first.pid)], check=True)
        first.stderr.read()
    assert ("another run is changing this node" in error, first.returncode) == (True, 0)


@pytest.mark.parametrize("when", ["at its restart", "at boot"])
def test_a_change_that_the_kubelet_cannot_start_with_is_undone(lab, when):
    works = lab.run(f"cat {DROP_INS}/90-nodetune.conf")
    # The kubelet knows this policy's name, and refuses it with an option that only it can check.
    header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
    lab.run(
        f"cat > {DROP_INS}/10-site.conf", header + "topologyManagerPolicyOptions: {unheard-of: x}"
    )
    if when == "at boot":
        lab.start_pods(manifest("tenant"))
    breaking = lab.profile(EXTRAS + 'topology_policy = "restricted"')
    try:
        error = lab.nodetune("apply", "--reboot", "--yes", *breaking, expect=1)["error"]
        assert "so its change was undone" in error
        assert lab.run(f"cat {DROP_INS}/90-nodetune.conf") == works
        failed = lab.failed_checks("--quick")
        assert list(failed) == ["node_matches_its_plan", "kubelet_runs_the_static_cpu_manager"]
    finally:
        lab.run(f"rm {DROP_INS}/10-site.conf")
        lab.remove_pods()


def test_rollback_leaves_the_node_as_it_was(lab):
    lab.nodetune("rollback", "--reboot", "--yes")
    assert lab.run(FINGERPRINT + LIVE_SETTINGS) == lab.untuned
    assert lab.run("ls /var/lib | grep nodetune || true") == ""


def test_a_node_that_loses_power_mid_apply_boots_and_is_converged(lab):
    # The first cut comes as GRUB's configuration is renamed into place, the second mid-restart.
    cuts = {
        "Kernel arguments": "until grep -q isolcpus /boot/grub/grub.cfg; do sleep 0.1; done",
        nri_knob.KNOB.title: "until [ -e /run/nodetune/stale/containerd.service ]; do :; done",
    }
    for step, moment in cuts.items():
        with start_apply(lab) as applying:
            assert reach(applying, [step])
            lab.run(f"timeout 100 sh -c '{moment}'")
            lab.cut_power()
            applying.kill()
        lab.power_on(print)
        lab.run("systemctl is-system-running --wait")
    lab.nodetune("apply", "--reboot", "--yes")
    lab.nodetune("verify", "--quick")
    assert lab.nodetune("apply", "--dry")["state"] == "unchanged"
