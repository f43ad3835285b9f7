"""Faults injected into a tuned node. `verify` must fail the check that names each."""

import pytest

from nodetune.model import paths
from nodetune.model.cpuset import CpuSet
from tests.lab.node import SPIN, manifest
from tests.lab.saved_states import TUNED

AGENT = paths.AGENT_UNIT
CHECKPOINT = "/var/lib/kubelet/cpu_manager_state"
KUBEPODS = "/sys/fs/cgroup/kubepods.slice"
RNG_IRQ = "/proc/irq/`awk -F: '/virtio.-input$/ {print $1+0}' /proc/interrupts`/smp_affinity_list"
NO_POLICY = 's/="/="--cpu-manager-policy=none /'
RESTART_AFRESH = f"systemctl stop kubelet; rm {CHECKPOINT}; systemctl start kubelet"


def host_task(name, command):
    return f"systemd-run --unit={name} --slice=-.slice -p RuntimeMaxSec=200 {command}"


# For each check: what its failure must name, and the fault. A group's faults are made at once.
FAULTS = {
    "settings": {
        "irqs_are_on_housekeeping_cpus": (
            "virtio",
            f"systemctl stop irqbalance; echo 6 > {RNG_IRQ}",
        ),
        "new_irqs_go_to_housekeeping_cpus": ("2-7", "echo ff > /proc/irq/default_smp_affinity"),
        "sysctls_match_the_plan": ("stat_interval", "echo 1 > /proc/sys/vm/stat_interval"),
        "no_host_process_can_run_on_isolated_cpus": (
            "CPUs 6: sleep",
            host_task("guest", "taskset -c 6 sleep 200"),
        ),
        "next_boot_keeps_the_kernel_arguments": (
            "the default boot entry has isolcpus",
            r"sed -i 's/nohz_full=\S*//' /boot/grub/grub.cfg",
        ),
        "kubelet_checkpoint_fits_its_settings": ("stale", f"sed -i s/0-7/0-3/ {CHECKPOINT}"),
        "no_cpu_limit_is_set_above_pods": (
            "kubepods.slice/cpu.max limits the pods below it to 0.5 CPUs",
            f"echo 50000 100000 > {KUBEPODS}/cpu.max",
        ),
    },
    "services": {
        "irqbalance_bans_the_isolated_cpus": (
            "irqbalance",
            "sed -i /^IRQBALANCE_BANNED/d /etc/default/irqbalance",
        ),
        "workqueues_are_on_housekeeping_cpus": (
            "CPUs 0-7",
            "echo ff > /sys/devices/virtual/workqueue/cpumask",
        ),
        "kubelet_runs_the_static_cpu_manager": (
            "policy is none",
            f"sed -i '{NO_POLICY}' /etc/default/kubelet; {RESTART_AFRESH}",
        ),
        "agent_is_running": ("not running", f"systemctl stop {AGENT}"),
        "no_realtime_host_task_can_run_on_isolated_cpus": (
            "CPUs 5: sh",
            host_task("hog", f"taskset -c 5 chrt -f 50 sh -c '{SPIN}'"),
        ),
    },
    "a unit and the kubelet": {
        "node_matches_its_plan": (
            paths.GPU_UNIT,
            f"sed -i 's/RestartSec=.*/RestartSec=99/' {paths.UNIT_FOLDER}/{paths.GPU_UNIT}",
        ),
        "kubelet_is_healthy": ("not running", "systemctl stop kubelet"),
    },
    "the plan": {
        "plan_is_in_force": ("plan.json is not valid JSON", f"sed -i '3,$d' {paths.PLAN}")
    },
}
ALSO_FAIL = {
    "kubelet_runs_the_static_cpu_manager": ["no_setting_was_left_out"],
    "no_realtime_host_task_can_run_on_isolated_cpus": ["no_host_process_can_run_on_isolated_cpus"],
    "agent_is_running": ["agent_is_attached_over_nri"],
}


@pytest.mark.parametrize("faults", FAULTS.values(), ids=FAULTS)
def test_faults_in_the_host_fail_their_checks_and_no_other(tuned, faults):
    may_fail = {"node_matches_its_plan"}
    for check, (_, fault) in faults.items():
        tuned.run(fault)
        may_fail |= {check, *ALSO_FAIL.get(check, ())}
    failed = tuned.failed_checks("--quick")
    for check, (culprit, _) in faults.items():
        assert culprit in failed.get(check, "it passed"), check
    assert set(failed) <= may_fail


def test_a_pending_reboot(tuned):
    tuned.nodetune("apply", "--yes", "--profile", "training", expect=3)
    assert list(tuned.failed_checks("--quick")) == ["no_reboot_is_pending"]


def test_a_limit_above_the_pods_shows_in_the_pod_probe(tuned):
    # Through systemd, which may write the file anew when the first pod starts.
    tuned.run("systemctl set-property --runtime kubepods.slice CPUQuota=150%")
    status, said = tuned.probe_pods()["guaranteed_pod_is_never_throttled"]
    assert (status, "the limit on /kubepods.slice" in said) == ("fail", True)


def test_a_pod_on_the_exclusive_cpus_of_another(tuned):
    whole_core = {"limits": {"cpu": "2", "memory": "64Mi"}}
    shared, pinned = tuned.start_pods(manifest("web"), manifest("pinned", resources=whole_core))
    tuned.nodetune("verify", "--quick")
    exclusive = min(
        map(CpuSet.parse, tuned.run(f"cat {pinned}/*/cpuset.cpus.effective").split()), key=len
    )
    # A cpuset that shares no CPU with its parent's falls back to the parent's.
    unit = shared.rpartition("/")[2]
    tuned.run(f"systemctl set-property --runtime {unit} AllowedCPUs={exclusive}")
    [(check, detail)] = tuned.failed_checks("--quick").items()
    assert check == "exclusive_cpus_run_no_other_pod"
    assert f"web-lab-node/main may run on CPUs {exclusive}, which default/pinned" in detail


def test_a_cleared_idle_flag_and_a_throttled_critical_pod(tuned):
    limited = manifest("limited", SPIN, "critical", {"limits": {"cpu": "100m"}})
    batch, _ = tuned.start_pods(manifest("batch", tier="batch"), limited)
    checks = tuned.nodetune("verify", "--quick", "--gate", "node")["checks"]
    [throttled] = [check for check in checks if check["status"] == "fail"]
    assert (throttled["id"], throttled["scope"]) == ("critical_pods_are_not_throttled", "workload")
    tuned.run(f"systemctl kill --signal=STOP {AGENT}; echo 0 > {batch}/cpu.idle")
    failed = tuned.failed_checks("--quick")
    tuned.run(f"systemctl kill --signal=CONT {AGENT}")
    assert "default/batch-lab-node has cpu.idle 0" in failed["pods_have_their_tier_settings"]
    assert "frozen" in failed["agent_is_running"]
    tuned.wait_for(f"grep -x 1 {batch}/cpu.idle", 60)


def test_the_probes_name_what_disturbs_them(tuned, tmp_path):
    (tmp_path / "limits.toml").write_text("[limits]\ntimer_p99_us = 1\n")
    tuned.run("taskset -a -p 3 `pidof containerd`")
    tuned.start_pods(manifest("confined"))
    tuned.run(f"systemctl stop irqbalance; echo 6 > {RNG_IRQ}")
    tuned.run(host_task("storm", "taskset -c 0 dd if=/dev/hwrng of=/dev/null bs=64"))
    tuned.run(host_task("guest", f"taskset -c 3 sh -c '{SPIN}'"))
    tuned.run(host_task("hog", f"taskset -c 4 chrt -f 50 dash -c '{SPIN}'"))
    failed = tuned.failed_checks("--profile", tmp_path / "limits.toml")
    print(failed)
    assert "CPU 6" in failed["isolated_cpus_take_no_device_interrupts"]
    assert "CPU 3 (idle): sh" in failed["isolated_cpus_run_no_other_tasks"]
    assert "CPU 4 (idle): dash" in failed["isolated_cpus_run_no_other_tasks"]
    assert "over 1 µs" in failed["latency_is_within_its_limits"]
    assert "confined" in failed["pods_inherit_no_cpu_affinity"]
    assert "may use only 0-1" in failed["burstable_pod_can_use_the_whole_shared_pool"]


def test_an_isolated_cpu_that_is_offline(tuned):
    tuned.run("echo 0 > /sys/devices/system/cpu/cpu7/online")
    failed = tuned.failed_checks("--quick")
    # On hotplug virtio-net opens its IRQs to every CPU, until irqbalance's next pass.
    assert "virtio" in failed.pop("irqs_are_on_housekeeping_cpus", "virtio")
    assert list(failed) == ["node_matches_its_plan", "kubelet_checkpoint_fits_its_settings"]
    assert failed["node_matches_its_plan"] == "the plan's isolated CPUs 7 are offline"


def test_a_first_attach_that_came_after_the_kubelet(start):
    tuned = start(TUNED)
    tuned.run(f"rm {paths.enabling_link(AGENT)}")
    tuned.reboot()
    tuned.wait_for_kubelet()
    tuned.run(f"systemctl enable --now {AGENT}; systemctl restart kubelet")
    assert list(tuned.failed_checks("--quick")) == ["agent_attached_before_the_kubelet_started"]
