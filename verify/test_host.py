"""The kernel's own work and the host's processes stay off isolated CPUs."""

import pytest

from nodetune.knobs import sysctls
from nodetune.model.profile import Power


def test_workqueues_are_on_housekeeping_cpus(partitioned, expect_none):
    expect_none(f"needs: {change}" for change in partitioned.drift("workqueues"))


def test_sysctls_match_the_plan(examination, expect_none):
    if not sysctls.wanted(examination.plan):
        pytest.skip("the profile sets none")
    needs = [f"needs: {change}" for change in examination.drift("sysctls")]
    expect_none([*needs, *examination.problems("sysctls")])


def test_power_settings_match_the_plan(examination, expect_none):
    if examination.plan.profile.power == Power():
        pytest.skip("the profile sets none")
    needs = [f"needs: {change}" for change in examination.drift("power")]
    expect_none([*needs, *examination.problems("power")])


def test_host_slices_are_on_housekeeping_cpus(partitioned, expect_none):
    expect_none(f"needs: {change}" for change in partitioned.drift("slices"))


def test_no_host_process_can_run_on_isolated_cpus(partitioned, expect_none):
    expect_none(_named(task) for task in partitioned.audit["intruders"])


def test_no_realtime_host_task_can_run_on_isolated_cpus(partitioned, expect_none):
    expect_none(_named(task) for task in partitioned.audit["intruders"] if task["realtime"])


def _named(task):
    return f"CPUs {task['cpus']}: {task['name']} (pid {task['pid']}, in /{task['cgroup']})"
