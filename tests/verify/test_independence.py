"""Checks judge a node without the knobs that tuned it, so a wrong knob cannot pass itself."""

import ast
import json
import re
from dataclasses import replace

import pytest

from nodetune.files.resources import PACKAGE, shipped
from nodetune.model import paths
from nodetune.node.apply.scheduling import TUNING_ORDER
from nodetune.node.knobs.claims import Claims
from nodetune.node.kubelet import configz
from tests.verify.stand_in_host import StandInHost

DRIFT = "node_matches_its_plan"
CPU = "/sys/devices/system/cpu"
KSM = "/sys/kernel/mm/ksm/run"
PROFILE = {
    "power": {"governor": "performance"},
    "kernel": {"sysfs": {KSM: 1}},
    "kubelet": {"config": {"podPidsLimit": 4096}},
}


def imports_a_knob(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
    return any(
        re.search(r"knob(?!s\.boot\.loader)|apply\.(?!reads|mounted_image)", name) for name in names
    )


def test_only_the_drift_checks_of_a_host_and_of_an_image_import_knobs():
    files = [*shipped("verify").glob("*.py"), *PACKAGE.glob("checking/*.py")]
    assert {path.name for path in files if imports_a_knob(path)} == {
        "gated.py",  # it runs a rollout's checks, and judges nothing
        "test_drift.py",
        "test_image.py",
    }
    assert (shipped("verify") / "test_drift.py").read_text().count("def test_") == 1


def tuned(node):
    node.write(f"{CPU}/cpufreq/policy0/scaling_available_governors", "powersave performance\n")
    node.write(f"{CPU}/cpufreq/policy0/scaling_governor", "ondemand\n")
    node.write(KSM, "0\n")
    host = StandInHost.tuned(node, **PROFILE)
    host.answers[configz.read] = None  # the kubelet's /configz
    return host


def test_right_knobs_pass(node):
    assert tuned(node).failures() == {}


@pytest.mark.parametrize(
    ("target", "right", "wrong", "check"),
    [
        ("/25/smp_affinity", "0,4", "0-1", "irqs_are_on_housekeeping_cpus"),
        ("default_smp_affinity", "11", "13", "new_irqs_go_to_housekeeping_cpus"),
        ("default/irqbalance", "1-3,5-7", "1-3", "irqbalance_bans_the_isolated_cpus"),
        ("workqueue", "11", "ee", "workqueues_are_on_housekeeping_cpus"),
        ("stat_interval", "10", "2", "sysctls_match_the_plan"),
        ("scaling_governor", "performance", "powersave", "power_settings_match_the_plan"),
        ("cpuset.cpus", "0,4", "0-4", "host_slices_are_on_housekeeping_cpus"),
        ("cpu.weight", "10000", "1000", "host_slices_are_on_housekeeping_cpus"),
        ("kubelet.conf.d", "0,4", "0,1", "kubelet_runs_the_static_cpu_manager"),
        ("kubelet.conf.d", "4096", "409", "kubelet_config_matches_the_plan"),
        (KSM, "1", "2", "sysfs_settings_match_the_plan"),
        (paths.FEATURES, "tiers=true", "tiers=false", "node_labels_match_its_state"),
    ],
)
def test_a_knob_that_writes_a_wrong_value_fails_its_check(
    node, monkeypatch, target, right, wrong, check
):
    def corrupted(method):
        def claim(self, path, value, *others, **keywords):
            if target in path:
                value = json.loads(json.dumps(value).replace(right, wrong))
            return method(self, path, value, *others, **keywords)

        return claim

    for name in ("setting", "file", "keys"):
        monkeypatch.setattr(Claims, name, corrupted(getattr(Claims, name)))
    # The suite's own process has the right knobs, so it sees drift too.
    assert set(tuned(node).failures()) == {check, DRIFT}


def test_a_knob_that_drops_a_kernel_argument_fails_the_boot_checks(node, monkeypatch):
    monkeypatch.setattr("nodetune.node.linux.cmdline.marked", lambda ours, extra: ours[1:])
    assert set(tuned(node).failures()) >= {
        "no_reboot_is_pending",
        "next_boot_keeps_the_kernel_arguments",
    }


@pytest.mark.parametrize("index", range(len(TUNING_ORDER)), ids=[k.name for k in TUNING_ORDER])
def test_the_drift_check_asks_every_knob(host, monkeypatch, index):
    from nodetune.node.apply import scheduling
    from verify.test_drift import _drift

    order = list(TUNING_ORDER)
    order[index] = replace(order[index], changes=lambda node, desired: 1 / 0)
    monkeypatch.setattr(scheduling, "TUNING_ORDER", order)
    node = host.node.platform()
    assert [fault.split(": ")[0] for fault in _drift(node, node.plan, ())] == [order[index].title]


def test_a_file_that_only_the_next_boot_reads_is_drift_alone(host):
    host.node.path("/etc/sysctl.d/zz-nodetune.conf").unlink()
    assert list(host.failures()) == [DRIFT]


def test_a_disabled_boot_unit_fails_the_plan(host):
    host.node.path(paths.enabling_link(paths.APPLY_UNIT)).unlink()
    assert list(host.failures()) == ["plan_is_in_force", DRIFT]


def test_deferred_kernel_arguments_are_no_drift(host):
    node = host.node
    node.path("/etc/default/grub.d/zzz-nodetune.cfg").unlink()
    node.update_grub()
    node.write(paths.ARGUMENTS_DUE, "")
    node.reboot()
    assert host.failures() == {}
