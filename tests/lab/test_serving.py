"""`verify` is safe on a node with tenants, and leaves nothing on it."""

import signal
import subprocess
import sys

import pytest

from nodetune.lab.access import HOST
from nodetune.model.cpuset import CpuSet
from tests.lab.node import GATE, MANIFESTS, PROBE_IS_GONE, SPIN_ON_7, manifest
from tests.lab.saved_states import TUNED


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
        "--nodetune-allow-skip=pods",
    )
    assert (allowed.returncode, "6 skipped" in allowed.stdout) == (0, True)
    assert tuned.run(tenants) == before


def test_a_batch_process_starved_inside_exec_does_not_hang_the_checks(tuned):
    execs = "taskset 80 sh -c 'while :; do /bin/busybox true; done'"
    critical, batch = tuned.start_pods(
        manifest("critical", GATE + SPIN_ON_7, "critical"),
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
def test_an_interrupted_probe_leaves_nothing_behind(start, ending):
    tuned = start(TUNED)
    options = [f"--hosts=ssh://{HOST}?controlpersist=0", f"--ssh-config={tuned.ssh_config}"]
    command = [sys.executable, "-m", "pytest", "verify/test_throttling.py", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as suite:
        tuned.wait_for(f"ls {MANIFESTS} | grep control")
        if ending == "killed probe":
            tuned.run("systemctl kill --signal=KILL nodetune-probe")
        subprocess.run(["kill", f"-{signal.SIGINT}", "--", f"-{suite.pid}"], check=False)
    tuned.wait_for(PROBE_IS_GONE)
