"""The core scenario. Its tests are steps, in order, on one node."""

import pytest

from nodetune.model.cpuset import CpuSet
from tests.lab.node import FINGERPRINT, manifest

pytestmark = pytest.mark.core


@pytest.fixture(scope="module")
def lab(boot):
    """It boots, for a first run just after a boot, and since a saved state has no NVMe drive."""
    return boot(sockets=2)


def ticks_per_s_alone(lab):
    """Counted apart from the probe, which spins on more CPUs than an emulator can keep time for."""
    ticks = "awk '/LOC:/ {print $8}' /proc/interrupts"
    spin = "systemd-run --slice=-.slice -p RuntimeMaxSec=8 taskset -c 6 sh -c 'while :; do :; done'"
    before, after = map(
        int, lab.run(f"{spin}; sleep 2; {ticks}; sleep 5; {ticks}; sleep 2").split()
    )
    print("ticks/s:", (after - before) / 5)
    return (after - before) / 5


@pytest.fixture(scope="module")
def untuned(lab):
    """The node with a batch pod and habits of its own, and what rollback must come back to."""
    lab.run(
        "echo IRQBALANCE_BANNED_CPUS=02 >> /etc/default/irqbalance; systemctl restart irqbalance"
    )
    lab.start_pods(manifest("at-boot", tier="batch"))
    return lab.run(FINGERPRINT), lab.run("cat /proc/cmdline")


def test_a_dry_run_reports_drift_and_changes_nothing(lab, untuned):
    assert lab.nodetune("apply", "--dry", expect=3)["cost"] == "reboot"
    assert lab.nodetune("status")["state"] == "untuned"
    assert lab.run(FINGERPRINT) == untuned[0]


def test_a_busy_cpu_takes_every_tick_before(lab):
    assert ticks_per_s_alone(lab) > 100


def test_pyinfra_converges_and_leaves_only_the_reboot_pending(lab, untuned):
    done = lab.tool("pyinfra", "-y", lab.inventory, "deploys/tune.py")
    assert done.returncode == 0, done.stderr
    assert "pending: reboot" in done.stderr
    result = lab.nodetune("apply", "--dry", expect=3)
    assert (result["changes"], len(result["pending"])) == ([], 1)


def test_the_whole_suite_passes_after_the_reboot(lab):
    assert lab.nodetune("apply", "--reboot", "--yes")["changes"] == ["reboot"]
    assert lab.first_act("at-boot")[1], "a batch pod that starts at boot was not idle at once"
    assert ticks_per_s_alone(lab) <= 5
    checks = lab.checks_of("verify/")
    assert {name: said for name, (status, said) in checks.items() if status == "fail"} == {}
    assert checks["busy_isolated_cpus_take_no_ticks"][0] == "pass"
    assert checks["critical_pod_wins_the_cpu_from_batch"][0] == "pass"


def test_a_second_apply_changes_and_restarts_nothing_in_at_most_3_commands(lab):
    before, commands = (lab.invocations(), lab.run(FINGERPRINT)), lab.commands_run()
    assert lab.nodetune("apply", "--reboot", "--yes")["state"] == "unchanged"
    assert 0 < lab.commands_run() - commands <= 3
    assert (lab.invocations(), lab.run(FINGERPRINT)) == before


def test_irqs_stay_put_through_a_late_driver_and_irqbalances_passes(lab):
    lab.run("modprobe -r nvme; modprobe nvme; sleep 25")
    listing = lab.run(
        "cd /proc/irq; for q in */nvme0q*; do echo $q `cat ${q%/*}/smp_affinity_list`; done"
    )
    rows = {
        path.split("/")[1]: (path.split("/")[0], cpus)
        for path, cpus in map(str.split, listing.splitlines())
    }
    assert CpuSet.parse(rows["nvme0q0"][1]) <= CpuSet.parse("0-1")
    managed, cpus = rows["nvme0q8"]
    assert not CpuSet.parse(cpus) <= CpuSet.parse("0-1")
    assert "refused" in lab.run(f"echo 0 > /proc/irq/{managed}/smp_affinity_list || echo refused")
    assert lab.nodetune("status")["state"] == "tuned"


def test_rollback_and_a_reboot_leave_the_node_untuned_and_its_kubelet_healthy(lab, untuned):
    lab.nodetune("rollback", "--reboot", "--yes")
    assert (lab.run(FINGERPRINT), lab.run("cat /proc/cmdline")) == untuned
    assert '"policyName":"none"' in lab.run("cat /var/lib/kubelet/cpu_manager_state")
    assert (
        lab.run("systemctl is-system-running; ls /var/lib | grep nodetune || true") == "running\n"
    )
    assert lab.first_act("at-boot")[:2] == (4, False)
    assert lab.nodetune("rollback", "--yes")["state"] == "unchanged"
