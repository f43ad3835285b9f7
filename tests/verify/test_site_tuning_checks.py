"""The checks of a site's tuning, each passing and failing on a stand-in node."""

import pytest

from nodetune.node.kubelet import configz
from nodetune.node.probes import shell
from tests.verify.stand_in_host import StandInHost
from tests.verify.test_verdicts import expect_none, run
from verify import test_jitter as jitter

HUGE = "/sys/kernel/mm/transparent_hugepage/enabled"
BIAS = "/sys/devices/system/cpu/cpu{}/power/energy_perf_bias"


def verdict(host, check):
    [result] = host.verify("-k", check)["checks"]
    return f"{result['status']}: {result['detail']}"


def answer_commands(host, outputs):
    """Each command prints the output whose key it holds, or else fails."""

    def answer(command, timeout_s):
        found = [text for key, text in outputs.items() if key in command]
        return [0, found[0], ""] if found else [1, "", "No such file or directory"]

    host.answers[shell.run] = answer


def test_sysfs_choices_and_wildcards(node):
    for path in (HUGE, BIAS.format(0), BIAS.format(1)):
        node.write(path, "6\n")
    sysfs = {HUGE: "madvise", BIAS.format(0): 8, BIAS.format("*"): 0}
    host = StandInHost.tuned(node, kernel={"sysfs": sysfs})
    node.write(HUGE, "always [madvise] never\n")
    assert verdict(host, "sysfs") == "pass: "
    node.write(HUGE, "[always] madvise never\n")
    assert verdict(host, "sysfs") == f"fail: {HUGE} is always, not madvise"
    node.path(HUGE).unlink()
    assert verdict(host, "sysfs") == f"fail: cannot read {HUGE}"


def test_modules_are_loaded_or_built_in(node):
    node.write("/lib/modules/6.12.0/modules.builtin", "kernel/fs/overlayfs/overlay.ko\n")
    host = StandInHost.tuned(node, kernel={"modules": ["nvidia-peermem", "overlay"]})
    assert verdict(host, "modules") == "fail: nvidia-peermem is not in /proc/modules"
    node.write("/proc/modules", "nvidia_peermem 16384 0 - Live 0x0000000000000000 (POE)\n")
    assert verdict(host, "modules") == "pass: "


def test_the_running_kubelet_outranks_its_files(node):
    config = {
        "syncFrequency": "90s",
        "failCgroupV1": False,
        "featureGates": {"A": True},
        "reservedMemory": [{"numaNode": 0, "limits": {"memory": "1024Mi"}}],
    }
    host = StandInHost.tuned(node, kubelet={"config": config})
    host.answers[configz.read] = None
    assert verdict(host, "kubelet_config") == "pass: by its files"
    running = {
        "syncFrequency": "1m30s",
        "featureGates": {"A": True, "B": False},
        "reservedMemory": [{"numaNode": 0, "limits": {"memory": "1Gi"}}],
    }
    host.answers[configz.read] = running
    assert verdict(host, "kubelet_config") == "pass: by its /configz"
    for wrong in ({"syncFrequency": "1m0s"}, {"failCgroupV1": True}, {"featureGates": None}):
        host.answers[configz.read] = running | wrong
        said = verdict(host, "kubelet_config")
        assert said.startswith(f"fail: by its /configz, the kubelet's {next(iter(wrong))}")


@pytest.mark.parametrize(
    ("mode", "said"), [("Enabled", "pass"), ("Disabled", "is Disabled, not"), ("", "is unknown")]
)
def test_persistence_mode(node, mode, said):
    node.add_gpu()
    host = StandInHost.tuned(node, gpu={"persistence_mode": True})
    node.write("/nvidia-smi/0000:17:00.0/persistence_mode", mode)
    assert said in verdict(host, "persistence")


def test_memlock_is_read_from_the_runtimes_process(node):
    host = StandInHost.tuned(node, containers={"memlock": "unlimited"})
    row = "Max locked memory         {}              unlimited            bytes     \n"
    for outputs, said in (
        ({"MainPID": "9\n", "/proc/9/limits": row.format("unlimited")}, "pass"),
        ({"MainPID": "9\n", "/proc/9/limits": row.format(8388608)}, "may lock 8388608 bytes"),
        ({"MainPID": "9\n"}, "cannot read /proc/9/limits"),
        ({"MainPID": "0\n"}, "containerd.service is not running"),
    ):
        answer_commands(host, outputs)
        assert said in verdict(host, "memlock")


def test_the_stack_limit_is_read_from_the_runtimes_process(node):
    host = StandInHost.tuned(node, containers={"stack": "64Mi"})
    row = "Max stack size            {:<20} {:<20} bytes     \n"
    for limits, said in (((64 << 20, 64 << 20), "pass"), ((8 << 20, "unlimited"), "8388608 bytes")):
        answer_commands(host, {"MainPID": "9\n", "/proc/9/limits": row.format(*limits)})
        assert said in verdict(host, "stack")


def test_an_unconfined_unit_is_judged_by_its_effective_cpuset(node):
    host = StandInHost.tuned(node, host={"unconfined_units": ["loader"]})
    cpusets = {"/system.slice/cpuset": "0,4\n", "/unconfined.slice/cpuset": "0-7\n"}
    for cgroup, said in (
        ("/unconfined.slice/loader.service", "pass: "),
        ("/system.slice/loader.service", "fail: loader.service may use only CPUs 0,4"),
        ("/other.slice", "fail: cannot read cpuset.cpus.effective of /sys/fs/cgroup/other.slice"),
        ("", "skip: none of them is running"),
    ):
        answer_commands(host, {"ControlGroup": f"{cgroup}\n", **cpusets})
        assert verdict(host, "unconfined") == said


def test_only_the_irqs_that_are_left_alone_may_stay_on_isolated_cpus(node):
    host = StandInHost.tuned(node, irqs={"leave_alone": ["eth25"]})
    assert (node.read("/proc/irq/25/smp_affinity_list"), host.failures()) == ("0-7\n", {})
    node.write("/proc/irq/24/smp_affinity_list", "0-7\n")
    assert verdict(host, "test_irqs_are") == "fail: IRQ 24, eth24, may fire on CPUs 0-7"


def test_the_jitter_checks_excuse_unconfined_units_and_irqs_that_are_left_alone():
    def task(owner):
        return {"name": "loader", "pid": 9, "owner": owner, "ms": 2000, "times": 400}

    def isolated(left_alone=(), **changed):
        measured = run(**{"tasks": [], "irqs": [], "preemptions_by_pods": 0, **changed})
        return jitter.isolated.__wrapped__({"runs": [measured]}, left_alone)

    irqs = [{"irq": 25, "name": "eth25", "count": 900}]
    jitter.test_isolated_cpus_take_no_device_interrupts(isolated({25}, irqs=irqs), (), expect_none)
    with pytest.raises(AssertionError, match="IRQ 25"):
        jitter.test_isolated_cpus_take_no_device_interrupts(isolated(irqs=irqs), (), expect_none)
    runs = [
        *isolated({25}, irqs=irqs),
        *isolated(tasks=[task("unconfined")]),
        *isolated(tasks=[task("host")]),
    ]
    assert jitter.alone.__wrapped__(runs, None) == runs[2:]
    jitter.test_isolated_cpus_run_no_other_tasks(runs[:2], [run()], expect_none)
