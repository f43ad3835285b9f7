"""The operations and facts under pyinfra itself, on a stand-in node."""

import json
import subprocess
import sys

import pytest

PLAN = "/etc/nodetune/plan.json"
UNIT = "/usr/lib/systemd/system/kubelet.service"
NOTE_A_CHANGE = """
tuned = operations.tune(profile="tiers-only")
server.shell(commands="echo changed >> /tmp/notes", _if=tuned.did_change)
"""
WITH_OR_WITHOUT_PROMPT = pytest.mark.parametrize("option", ["-y", "-v"])


def fact(deploy, call):
    return json.loads(deploy(f"print(json.dumps(host.get_fact({call})))", "--dry").stdout)


@pytest.fixture
def install_kubelet(stock):
    stock.path(UNIT).rename(stock.path("/tmp/unit"))
    return f"server.shell(commands='cat /tmp/unit > {UNIT}')\n"


def test_a_dry_run_names_the_changes_and_makes_none(stock, deploy):
    before = stock.persistent_files()
    said = deploy("operations.tune()", "--dry").stderr
    assert "IRQ affinity" in said
    assert "pending: reboot" in said
    assert stock.persistent_files() == before


def test_only_the_run_that_tunes_reports_a_change(stock, deploy):
    deploy(NOTE_A_CHANGE)
    deploy(NOTE_A_CHANGE)
    assert stock.read("/tmp/notes") == "changed\n"


def test_a_false_condition_skips_it(stock, deploy):
    deploy("operations.tune(_if=lambda: False)")
    assert not stock.path(PLAN).exists()


@WITH_OR_WITHOUT_PROMPT
def test_it_can_follow_the_operation_that_installs_the_kubelet(
    stock, deploy, install_kubelet, option
):
    said = deploy(f"{install_kubelet}operations.tune()", option).stderr
    assert ("unless an earlier operation fixes it" in said) == (option != "-y")
    assert "static" in stock.read("/etc/kubernetes/kubelet.conf.d/90-nodetune.conf")


@WITH_OR_WITHOUT_PROMPT
def test_it_plans_from_the_files_that_earlier_operations_wrote(stock, deploy, option):
    rewrite = "server.shell(commands='echo KUBELET_EXTRA_ARGS=--v=4 > /etc/default/kubelet')\n"
    deploy(f"{rewrite}operations.tune()", option)
    assert "--v=4 --config-dir=" in stock.read("/etc/default/kubelet")


def test_a_failed_preflight_fails_the_operation_and_not_the_deploy(stock, deploy, install_kubelet):
    script = "operations.tune(_ignore_errors=True)\nserver.shell(commands='echo on > /tmp/notes')"
    assert "install the kubelet first" in deploy(script).stderr
    assert (stock.read("/tmp/notes"), stock.path(PLAN).exists()) == ("on\n", False)
    deploy("operations.tune()", expect=1)


def test_a_profile_that_cannot_be_read_fails_a_dry_run(deploy):
    said = deploy("operations.tune(profile='absent.toml')", "--dry", expect=1).stderr
    assert "cannot read the profile absent.toml" in said


def test_the_topology_has_cores_and_numa_nodes(deploy):
    topology = fact(deploy, "facts.Topology")
    assert (topology["online"], topology["cores"][0]["cpus"]) == ("0-7", "0,4")
    assert topology["numa_nodes"] == {"0": "0-1,4-5", "1": "2-3,6-7"}


def test_the_plan_is_known_before_tuning_and_follows_the_nodes_profile_after(deploy):
    before = fact(deploy, "facts.CpuPlan")
    assert (before["isolated"], before["stored"]) == ("1-3,5-7", False)
    deploy("operations.tune(profile='tiers-only')")
    after = fact(deploy, "facts.CpuPlan")
    assert (after["isolated"], after["stored"]) == ("", True)
    assert fact(deploy, "facts.CpuPlan, profile='training'")["isolated"] == "1-3,5-7"


def test_the_status_tells_whether_a_reboot_is_due_and_whom_it_would_disturb(stock, deploy):
    status = fact(deploy, "facts.Status")
    assert (status["state"], status["reboot_required"]) == ("untuned", False)
    deploy("operations.tune()")
    stock.run_gpu_pod()
    status = fact(deploy, "facts.Status")
    assert (status["state"], status["reboot_required"]) == ("pending", True)
    assert len(status["running_pods"]) == len(status["running_gpu_pods"]) == 1


def test_pyinfras_own_command_prints_a_fact(stock):
    command = [sys.executable, "-m", "pyinfra", stock.inventory, "fact", "nodetune.facts.CpuPlan"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (done.returncode, '"isolated": "1-3,5-7"' in done.stderr) == (0, True), done.stderr
