"""`verify` is safe on a node with tenants, and reaches nodes as the inventory says."""

import signal
import subprocess
import sys

import pytest

from nodetune.lab.access import HOST
from nodetune.model.cpuset import CpuSet
from tests.lab.node import MANIFESTS, SPIN, manifest

NOTHING_LEFT = f"""
! systemctl is-active nodetune-probe && ! ls -d /run/nodetune-probe &&
! ls {MANIFESTS} | grep probe && ! find /sys/fs/cgroup/kubepods* | grep -E 'pod[0-9a-f]{{32}}'
"""


def test_on_a_full_node_no_pod_is_started_and_no_tenants_cpu_is_used(tuned):
    whole = {"limits": {"cpu": "4", "memory": "64Mi"}}
    held, _ = tuned.start_pods(
        manifest("pinned", resources=whole),
        manifest(
            "rest", "while :; do usleep 200000; done", resources={"requests": {"cpu": "1900m"}}
        ),
    )
    tenants = "ctr -n k8s.io tasks list | sort"
    before = tuned.run(tenants)
    result = tuned.nodetune("verify", "--allow-skip", "jitter", expect=1)
    failed = [check["detail"] for check in result["checks"] if check["status"] == "fail"]
    assert all("no proven room" in detail for detail in failed), failed
    exclusive = min(
        map(CpuSet.parse, tuned.run(f"cat {held}/*/cpuset.cpus.effective").split()), key=len
    )
    probed = CpuSet.of(run["cpu"] for run in result["measurements"]["jitter"]["runs"])
    assert (len(exclusive), probed) == (4, CpuSet.parse("0-7") - exclusive)
    allowed = tuned.tool(
        "pytest",
        "verify/test_throttling.py",
        f"--hosts=ssh://{HOST}",
        f"--ssh-config={tuned.ssh_config}",
        "--allow-skip=pods",
    )
    assert (allowed.returncode, "6 skipped" in allowed.stdout) == (0, True)
    assert tuned.run(tenants) == before


def test_a_batch_process_starved_inside_exec_does_not_hang_the_checks(tuned):
    gate = "until [ -e /notes/go ]; do sleep 1; done"
    execs = "taskset 80 sh -c 'while :; do /bin/busybox true; done'"
    critical, batch = tuned.start_pods(
        manifest("critical", f"{gate}; taskset 80 sh -c '{SPIN}'", "critical"),
        manifest("batch", f"for n in `seq 40`; do {execs} & done; wait", "batch"),
    )
    stats = f"$(sed 's|.*|/proc/&/stat|' {batch}/*/cgroup.procs)"
    stuck = f"timeout -s KILL 5 cat {stats} > /dev/null 2>&1; test $? = 137"
    tuned.run("sleep 10; touch /run/notes/go")
    # Each pause lets them move on, until one is caught there.
    freeze = f"{critical}/cgroup.freeze"
    tuned.wait_for(f"echo 1 > {freeze}; sleep 3; echo 0 > {freeze}; sleep 1; {stuck}")
    tuned.nodetune("verify", "--quick")
    tuned.nodetune("status")


@pytest.mark.parametrize("ending", ["lost connection", "killed probe"])
def test_an_interrupted_probe_leaves_nothing_behind(tuned, ending):
    options = [f"--hosts=ssh://{HOST}?controlpersist=0", f"--ssh-config={tuned.ssh_config}"]
    command = [sys.executable, "-m", "pytest", "verify/test_throttling.py", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as suite:
        tuned.wait_for(f"ls {MANIFESTS} | grep control")
        if ending == "killed probe":
            tuned.run("systemctl kill --signal=KILL nodetune-probe")
        subprocess.run(["kill", f"-{signal.SIGINT}", "--", f"-{suite.pid}"], check=False)
    tuned.wait_for(NOTHING_LEFT)


@pytest.fixture
def with_inventory(tuned):
    """Rewrites the node's entry in the inventory, for the length of a test."""
    original = tuned.inventory.read_text()
    data = tuned.connection()
    yield lambda **changed: tuned.inventory.write_text(f"lab = [({HOST!r}, {data | changed!r})]")
    tuned.inventory.write_text(original)


def test_a_quick_run_costs_at_most_3_commands(tuned):
    before = tuned.commands_run()
    tuned.nodetune("verify", "--quick")
    assert 0 < tuned.commands_run() - before <= 3


def test_a_sudo_password_works_and_a_missing_one_is_named(tuned, with_inventory):
    tuned.run("echo lab:secret | chpasswd; echo 'lab ALL=(ALL) PASSWD: ALL' > /etc/sudoers.d/zz")
    try:
        with_inventory(_sudo_password="secret")
        tuned.nodetune("verify", "--quick")
        with_inventory(_sudo_password="wrong")
        assert "password" in tuned.failed_checks("--quick")["node_can_be_examined"]
    finally:
        tuned.run("rm /etc/sudoers.d/zz")


def test_a_jump_host_works_and_host_keys_are_checked(tuned, with_inventory, tmp_path):
    known = (tuned.folder / "known_hosts").read_text()
    config = tuned.ssh_config.read_text() + f"Host localhost\n  ProxyJump {HOST}\n"
    (tmp_path / "config").write_text(config)
    (tmp_path / "known").write_text(f"{known}localhost {known.split(maxsplit=1)[1]}")
    inside = {
        "ssh_hostname": "localhost",
        "ssh_port": 22,
        "ssh_config_file": str(tmp_path / "config"),
    }
    with_inventory(**inside, ssh_known_hosts_file=str(tmp_path / "known"))
    tuned.nodetune("verify", "--quick")
    (tmp_path / "none").touch()
    with_inventory(ssh_known_hosts_file=str(tmp_path / "none"))
    assert "host key" in tuned.failed_checks("--quick")["node_can_be_examined"].lower()


def test_the_healthy_node_passes_10_runs_of_10(tuned):
    for _ in range(10):
        measured = tuned.nodetune("verify")["measurements"]
        runs = [run for run in measured["jitter"]["runs"] if run["role"] == "isolated"]
        ticks = max(run["ticks"] / run["seconds"] for run in runs)
        seconds = measured["jitter"]["measured_s"] + measured["pods"]["measured_s"]
        print(f"{seconds:.0f} s, at most {ticks:.2f} ticks/s", flush=True)
    tuned.wait_for(NOTHING_LEFT, 10)
