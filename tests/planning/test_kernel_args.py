import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from nodetune.cli.plan.command import plan as plan_command
from nodetune.fleet import baking
from nodetune.fleet.host_config import HostConfig
from nodetune.fleet.plans import PlanReport
from nodetune.fleet.rollout.pods import fit_problem
from nodetune.fleet.status import _drift
from nodetune.model.cpuset import CpuSet
from nodetune.model.errors import InputError
from nodetune.model.example import example_snapshot
from nodetune.model.machine import Irq
from nodetune.node.apply.local.this_node import plan_for_this_hardware
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.linux.machine import read_machine
from nodetune.node.platform import Platform
from nodetune.planning import kernel_args
from nodetune.planning.planner import make_plan
from nodetune.profiles import loading

ONLINE = "/sys/devices/system/cpu/online"
UNFORESEEABLE = [
    "maxcpus=4", "maxcpus=0", "maxcpus=0x4", "maxcpus=07", "maxcpus=four", "nr_cpus=7", "nr-cpus=4",
    "possible_cpus=4", "nosmp", "nolapic", "acpi=off", "numa=off", "numa=fake=4",
    "mitigations=auto,nosmt", "mds=full,nosmt", "retbleed=unret,nosmt", "l1tf=full",
    "l1tf=full,force", "l1tf=flush,nosmt", "tsx_async_abort=full,nosmt",
]  # fmt: skip
DEFEATING = ["nohz=off", "cgroup_disable=memory,cpuset", "systemd.unified_cgroup_hierarchy=0"]


def profile(*args, **cpus):
    return loading.merge([loading.check({"kernel": {"args": args}, "cpus": cpus}, "test")])


def machine(online=None):
    """192 CPUs, of which 96-191 are second threads."""
    snapshot = example_snapshot()
    snapshot.files[ONLINE] = online or snapshot.files[ONLINE]
    return read_machine(snapshot)


@pytest.mark.parametrize("word", ["nosmt", "nosmt=force"])
def test_nosmt_gives_the_plan_of_the_machine_that_will_boot(word):
    plan = make_plan(machine(), profile(word))
    assert plan.housekeeping | plan.isolated == CpuSet.parse("0-95")
    assert replace(plan, reasons=plan.reasons[1:]) == make_plan(machine("0-95"), profile(word))


def test_the_report_counts_the_cpus_that_nosmt_leaves():
    node = Platform(example_snapshot())
    for partition, after in ((True, 92), (False, 96)):
        plan = make_plan(node.machine, profile("nosmt", partition=partition))
        report = PlanReport.of(node, plan, []).as_json()
        assert report["allocatable_cpus"] == {"before": 192, "after": after}
        assert "nosmt takes CPUs 96-191 offline" in report["reasons"][0]


def test_housekeeping_on_a_thread_that_nosmt_takes_is_refused():
    with pytest.raises(InputError, match=r"nosmt takes offline: 96-97; use 0-1$"):
        make_plan(machine(), profile("nosmt", housekeeping="0-1,96-97"))


def test_nosmt_takes_one_reboot_and_rolls_back(node):
    before, tables = node.persistent_files(), {"kernel": {"args": ["nosmt"]}}
    assert node.problems(**tables) == ""
    node.apply(**tables)
    assert node.apply(**tables) == ([], ["reboot to load the kernel arguments"])
    node.write(ONLINE, "0-3\n")
    node.reboot()
    assert {"nosmt", "nohz_full=1-3", "irqaffinity=0"} <= set(node.platform().kernel_args)
    assert plan_for_this_hardware(node.platform()) == node.platform().plan
    assert node.apply(**tables) == ([], [])
    node.rollback()
    node.write(ONLINE, "0-7\n")
    node.reboot()
    node.rollback()
    assert node.persistent_files() == before


def test_dropping_nosmt_warns_of_a_second_reboot(node):
    node.apply(kernel={"args": ["nosmt"]})
    node.write(ONLINE, "0-3\n")
    node.reboot()
    [warning] = PlanReport.of(node.platform(), node.desired().plan, []).warnings
    assert "without nosmt" in warning
    assert not PlanReport.of(node.platform(), node.platform().plan, []).warnings


@pytest.mark.parametrize("word", UNFORESEEABLE + DEFEATING)
def test_an_argument_that_no_plan_can_follow_is_refused_by_name(node, word):
    assert f"kernel.args: {word} " in node.problems(kernel={"args": [word]})


@pytest.mark.parametrize(
    "word", ["isolcpus=1", "nohz_full=1", "nohz-full=1", "rcu_nocbs", "irqaffinity=0"]
)
def test_an_argument_that_the_plan_sets_is_refused_by_name(word):
    with pytest.raises(InputError, match=f"kernel.args: {word} "):
        profile(word)


@pytest.mark.parametrize(
    "words",
    [
        ["maxcpus=192"],
        ["nr_cpus=0x100"],
        ["mitigations=off", "l1tf=flush", "nohz=on", "numa_balancing=disable", "acpi=force"],
        ["nosmt", "mitigations=auto,nosmt"],
        ["cgroup_disable=memory", "systemd.unified_cgroup_hierarchy=1"],
    ],
)
def test_arguments_that_do_not_affect_the_plan_are_accepted(words):
    assert kernel_args.conflicts(machine(), profile(*words)) == []


def test_smt_arguments_pass_where_there_is_no_smt():
    assert kernel_args.conflicts(machine("0-95"), profile("mitigations=auto,nosmt")) == []


def test_nosmt_is_refused_on_arm_where_only_some_kernels_know_it():
    arm = replace(machine(), irqs=(Irq(11, "GICv3 30 Level arch_timer", None),))
    assert make_plan(arm, profile("nosmt")).isolated.last == 191
    assert "nosmt" in kernel_args.conflicts(arm, profile("nosmt"))[0]


@pytest.mark.parametrize("word", UNFORESEEABLE)
def test_a_node_that_has_booted_with_the_argument_is_planned_as_it_is(node, word):
    first = {"kernel": {"args": [word]}, "cpus": {"partition": False}}
    assert node.problems(**first) == ""
    node.apply(**first)
    node.reboot()
    assert node.problems(kernel={"args": [word]}) == ""


@pytest.mark.parametrize("word", ["nosmt", "maxcpus=4", "mitigations=auto,nosmt"])
def test_a_stored_plan_that_ignored_the_argument_boots_and_rolls_back(node, word):
    before = node.persistent_files()
    node.converge(DesiredState(replace(node.desired().plan, profile=profile(word)), b"program"))
    node.write(ONLINE, "0-3\n")
    node.reboot()
    assert plan_for_this_hardware(node.platform()).isolated <= CpuSet.parse("1-3")
    assert plan_for_this_hardware(node.platform()).partitions
    node.rollback()
    node.reboot()
    node.rollback()
    assert node.persistent_files() == before


def test_saved_machines_are_refused_too(tmp_path):
    (path := tmp_path / "p.toml").write_text(f"kernel.args = {json.dumps(['maxcpus=8'])}")
    result = CliRunner().invoke(plan_command, ["--machine", "example", "--profile", str(path)])
    assert isinstance(result.exception, InputError)
    assert "maxcpus=8" in str(result.exception)
    config = HostConfig(profile("maxcpus=8"), False, False)
    with pytest.raises(InputError, match="maxcpus=8"):
        baking.plan_image(config, Path("example"))
    assert baking.plan_image(config, None).extra_args == ["maxcpus=8"]


def test_pods_must_fit_in_the_cpus_that_nosmt_leaves(node):
    before = node.platform()
    node.apply(kernel={"args": ["nosmt"]})
    pod = SimpleNamespace(millicpus=5000, memory=0, exclusive_cpus=[])
    assert "3 would be allocatable" in fit_problem([pod], before, node.platform())


def test_status_reads_a_stored_plan_that_this_release_would_refuse(node):
    named = node.desired(cpus={"housekeeping": "0,4"}).plan
    node.converge(
        DesiredState(replace(named, profile=profile("nosmt", housekeeping="0,4")), b"program")
    )
    assert "reboot to load the kernel arguments" in map(str, _drift(node.platform()).pending)
