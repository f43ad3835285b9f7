"""Faults injected into a tuned node. `verify` must fail the check that names each."""

import pytest

from nodetune.model import paths
from nodetune.model.cpuset import CpuSet
from tests.lab.node import SPIN, manifest

AGENT = paths.AGENT_UNIT
CHECKPOINT = "/var/lib/kubelet/cpu_manager_state"
KUBEPODS = "/sys/fs/cgroup/kubepods.slice"
RNG_IRQ = "/proc/irq/`awk -F: '/virtio.-input$/ {print $1+0}' /proc/interrupts`/smp_affinity_list"
RESTART_KUBELET_AFRESH = f"systemctl stop kubelet; rm {CHECKPOINT}; systemctl start kubelet"


def host_task(name, command):
    return f"systemd-run --unit={name} --slice=-.slice -p RuntimeMaxSec=200 {command}"


def edit(path, expression, then="true"):
    """The fault, and its undoing."""
    return (
        f"cp {path} /run/kept; sed -i '{expression}' {path}; {then}",
        f"cp /run/kept {path}; {then}",
    )


def overwrite(path, wrong, right):
    return f"echo {wrong} > {path}", f"echo {right} > {path}"


FAULTS = {
    "irqs_are_on_housekeeping_cpus": (
        "virtio",
        f"systemctl stop irqbalance; echo 6 > {RNG_IRQ}",
        f"echo 0-1 > {RNG_IRQ}; systemctl start irqbalance",
    ),
    "new_irqs_go_to_housekeeping_cpus": (
        "2-7",
        *overwrite("/proc/irq/default_smp_affinity", "ff", 3),
    ),
    "irqbalance_bans_the_isolated_cpus": (
        "irqbalance",
        *edit("/etc/default/irqbalance", "/^IRQBALANCE_BANNED/d"),
    ),
    "workqueues_are_on_housekeeping_cpus": (
        "CPUs 0-7",
        *overwrite("/sys/devices/virtual/workqueue/cpumask", "ff", 3),
    ),
    "sysctls_match_the_plan": ("stat_interval", *overwrite("/proc/sys/vm/stat_interval", 1, 10)),
    "no_host_process_can_run_on_isolated_cpus": (
        "CPUs 6: sleep",
        host_task("guest", "taskset -c 6 sleep 200"),
        "systemctl stop guest",
    ),
    "no_realtime_host_task_can_run_on_isolated_cpus": (
        "CPUs 5: sh",
        host_task("hog", f"taskset -c 5 chrt -f 50 sh -c '{SPIN}'"),
        "systemctl stop hog",
    ),
    "next_boot_keeps_the_kernel_arguments": (
        "GRUB",
        *edit("/boot/grub/grub.cfg", r"s/nohz_full=\S*//"),
    ),
    "kubelet_checkpoint_fits_its_settings": ("stale", *edit(CHECKPOINT, "s/0-7/0-3/")),
    "kubelet_runs_the_static_cpu_manager": (
        "policy is none",
        *edit("/etc/default/kubelet", 's/="/="--cpu-manager-policy=none /', RESTART_KUBELET_AFRESH),
    ),
    "no_cpu_limit_is_set_above_pods": (
        "kubepods.slice/cpu.max limits the pods below it to 0.5 CPUs",
        *overwrite(f"{KUBEPODS}/cpu.max", "50000 100000", "max 100000"),
    ),
    "node_matches_its_plan": (
        paths.GPU_UNIT,
        *edit(f"{paths.UNIT_FOLDER}/{paths.GPU_UNIT}", "s/RestartSec=.*/RestartSec=99/"),
    ),
    "plan_is_in_force": ("plan.json is not valid JSON", *edit(paths.PLAN, "3,$d")),
    "kubelet_is_healthy": ("not running", "systemctl stop kubelet", "systemctl start kubelet"),
    "agent_is_running": ("not running", f"systemctl stop {AGENT}", f"systemctl start {AGENT}"),
}
ALSO_FAIL = {
    "kubelet_runs_the_static_cpu_manager": ["no_setting_was_left_out"],
    "no_realtime_host_task_can_run_on_isolated_cpus": ["no_host_process_can_run_on_isolated_cpus"],
    "agent_is_running": ["agent_is_attached_over_nri"],
}


def test_the_probes_measure_an_untuned_node_and_fail_it(lab):
    if lab.run(f"test -e {paths.PLAN} || echo untuned").strip() != "untuned":
        pytest.skip("NODETUNE_LAB_DIR names a node that is tuned already")
    result = lab.nodetune("verify", expect=1)
    failed = {c["id"]: c["detail"] for c in result["checks"] if c["status"] == "fail"}
    assert [detail for detail in failed.values() if "could not run" in detail] == []
    assert [detail for detail in failed.values() if detail.startswith("unexpected")] == []
    assert result["measurements"]["pods"]["pods"]["guaranteed"]["cpuset"] == "0-7"
    assert "ticks/s" in failed["busy_isolated_cpus_take_no_ticks"]
    assert "shares CPUs 0-7" in failed["guaranteed_pod_has_exclusive_cores"]
    assert "of a contended CPU" in failed["critical_pod_wins_the_cpu_from_batch"]


@pytest.mark.parametrize("check", FAULTS)
def test_a_fault_in_the_host(tuned, check):
    culprit, inject, undo = FAULTS[check]
    tuned.run(inject)
    try:
        failed = tuned.failed_checks("--quick")
        assert culprit in failed.get(check, "it passed")
        assert set(failed) <= {check, "node_matches_its_plan", *ALSO_FAIL.get(check, ())}
    finally:
        tuned.run(undo)


def test_the_node_is_healthy_again_after_those_and_its_restarts(tuned):
    checks = {
        check["id"]: check["status"] for check in tuned.nodetune("verify", "--quick")["checks"]
    }
    assert checks["agent_attached_before_the_kubelet_started"] == "pass"


def test_a_pending_reboot(tuned):
    tuned.nodetune("apply", "--yes", "--profile", "training", expect=3)
    failed = tuned.failed_checks("--quick")
    tuned.nodetune("apply", "--yes")
    assert list(failed) == ["no_reboot_is_pending"]


def test_a_limit_above_the_pods_shows_in_the_pod_probe(tuned):
    tuned.run(f"echo 150000 100000 > {KUBEPODS}/cpu.max")
    try:
        failed = tuned.failed_checks("--allow-skip", "jitter")
    finally:
        tuned.run(f"echo max 100000 > {KUBEPODS}/cpu.max")
    assert "1.5 CPUs" in failed["no_cpu_limit_is_set_above_pods"]
    assert "the limit on /kubepods.slice" in failed["guaranteed_pod_is_never_throttled"]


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
    try:
        failed = tuned.failed_checks("--profile", tmp_path / "limits.toml")
    finally:
        tuned.run(f"systemctl stop storm guest hog; echo 0-1 > {RNG_IRQ}")
        tuned.run("systemctl restart irqbalance containerd")
    print(failed)
    assert "CPU 6" in failed["isolated_cpus_take_no_device_interrupts"]
    assert "CPU 3 (idle): sh" in failed["isolated_cpus_run_no_other_tasks"]
    assert "CPU 4 (idle): dash" in failed["isolated_cpus_run_no_other_tasks"]
    assert "over 1 µs" in failed["latency_is_within_its_limits"]
    assert "confined" in failed["pods_inherit_no_cpu_affinity"]
    assert "may use only 0-1" in failed["burstable_pod_can_use_the_whole_shared_pool"]


def test_an_isolated_cpu_that_is_offline(tuned):
    tuned.run("echo 0 > /sys/devices/system/cpu/cpu7/online")
    try:
        failed = tuned.failed_checks("--quick")
    finally:
        tuned.run("echo 1 > /sys/devices/system/cpu/cpu7/online")
    # On hotplug virtio-net opens its IRQs to every CPU, until irqbalance's next pass.
    assert "virtio" in failed.pop("irqs_are_on_housekeeping_cpus", "virtio")
    assert list(failed) == ["node_matches_its_plan", "kubelet_checkpoint_fits_its_settings"]
    assert failed["node_matches_its_plan"] == "the plan's isolated CPUs 7 are offline"


def test_a_first_attach_that_came_after_the_kubelet(tuned):
    tuned.run(f"rm {paths.enabling_link(AGENT)}")
    tuned.reboot()
    tuned.wait_for_kubelet()
    tuned.run(f"systemctl enable --now {AGENT}; systemctl restart kubelet")
    assert list(tuned.failed_checks("--quick")) == ["agent_attached_before_the_kubelet_started"]
