"""`gpu test` on a tuned node, with a stand-in for the driver. The tests are steps, in order."""

import json

import pytest

from nodetune.lab.access import HOST
from tests.lab.control_plane import ControlPlane
from tests.lab.node import GPU, SPIN, manifest
from tests.lab.saved_states import TUNED
from tests.stand_ins import cuda

CRITICAL = "a_critical_cgroup_keeps_its_gpu_fed_beside_batch_load"
LOADERS = f"exec 3> /dev/nvidia0; for n in 1 2 3 4; do sh -c '{SPIN}' & done; wait"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        options = "--allow-privileged --kubelet-preferred-address-types=Hostname"
        plane.start(controllers=False, apiserver=options)
        yield plane


@pytest.fixture(scope="module")
def lab(boot, plane):
    return boot(TUNED, forwards=plane.direct_forwards())


@pytest.fixture
def load_driver(lab, tmp_path_factory):
    def load(*states):
        lab.load_gpu_driver(tmp_path_factory.mktemp("driver"), *states, kind=cuda.StandInDriver)

    return load


def verdicts(lab, inventory, host=HOST):
    done = lab.tool("nodetune", "gpu", "test", inventory, "--quick", "--json")
    found = json.loads(done.stdout)["hosts"][host]
    print([gpu["reasons"] for gpu in found["gpus"].values()])
    assert found["error"] is None
    verdicts = [gpu["verdict"] for gpu in found["gpus"].values()]
    assert done.returncode == (verdicts != ["pass"] * len(verdicts))
    return verdicts


def test_with_no_driver_it_says_so_in_one_line(lab):
    done = lab.tool("nodetune", "gpu", "test", lab.inventory)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    assert "lab-node: there is no NVIDIA driver" in done.stderr


def test_it_needs_no_root_until_a_real_pod_is_allocated_a_gpu(lab, load_driver, tmp_path):
    load_driver({}, {})
    as_a_user = tmp_path / "user.py"
    as_a_user.write_text(f"lab = {[(HOST, {**lab.connection(), '_sudo': False})]!r}")
    assert verdicts(lab, as_a_user) == ["pass", "pass"]
    lab.start_device_plugin()
    lab.start_pods(manifest("trainer", resources=GPU))
    assert verdicts(lab, as_a_user) == ["unknown", "unknown"]
    assert sorted(verdicts(lab, lab.inventory)) == ["busy", "pass"]


def test_verify_proves_the_tiers_on_the_free_gpu_and_fails_with_them_off(lab):
    def checks(*selection):
        found = lab.checks_of("verify/test_gpu_work.py", "--gpu-test", *selection)
        print(found)
        lab.run("! systemctl is-active nodetune-probe && ! ls -d /sys/fs/cgroup/nodetune-bench*")
        return {check: status for check, (status, _) in found.items()}

    lab.show_gpus_on_the_bus("c1", "c2")
    assert [*checks().values()] == ["pass"] * 4
    lab.run("nodetune-node off")
    assert checks("-k", CRITICAL) == {CRITICAL: "fail"}
    lab.run("nodetune-node on")


def test_diagnose_judges_a_process_that_is_in_no_pod(lab, load_driver):
    lab.remove_pods()
    lab.wait_for("busybox wget -q -O- http://127.0.0.1:9478/samples | grep 'no pod holds'")
    lab.write({"/run/loaders": LOADERS})
    lab.run("systemd-run --unit=job -p CPUAffinity=1 sh /run/loaders")
    pid = int(lab.run("systemctl show -P MainPID job"))
    load_driver({"pid": pid, "busy": 25}, {})
    done = lab.tool("nodetune", "gpu", "diagnose", lab.inventory, "--window=10", "--json")
    lab.run("systemctl stop job")
    found = json.loads(done.stdout)["gpus"]["GPU-0"]
    assert (found["verdict"], found["processes"]) == ("cpu-starved", [f"{pid} (sh)"]), found


def test_it_runs_through_kubernetes(lab, plane, load_driver, monkeypatch):
    load_driver({}, {"wrong": cuda.IN_COMPUTE}, {})
    plane.join_directly(lab)
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    monkeypatch.setenv("NODETUNE_KUBERNETES_IMAGE", "localhost/busybox:lab")
    host = "@kubernetes/localhost"
    assert verdicts(lab, host, host) == ["pass", "fail", "pass"]
