"""The test of a node's GPUs, on the stand-in for NVIDIA's driver."""

import os
import resource
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from nodetune.fleet import bundle
from nodetune.fleet.gpus import selftest, speeds
from nodetune.model.errors import NodetuneError
from nodetune.node.gpu.selftest import node_run, watch
from tests.fleet.test_bundle import call
from tests.stand_ins import checkpoints, cuda
from tests.stand_ins.nvml import LOST, NO_PERMISSION, NOT_SUPPORTED, UNKNOWN

BRIEF = node_run.Request(selftest.kernels(), launch_s=0.01, stress_s=0.01, patience_s=60)
WITH_NVLINKS = {"nvlinks": 12}
SLURM = "sys/fs/cgroup/system.slice/slurmstepd.scope"


@pytest.fixture
def tested(driver, monkeypatch):
    """Returns the judged results for GPUs that differ from healthy ones in these ways."""
    monkeypatch.setattr(watch, "_BETWEEN_LOOKS_S", 0.01)

    def run(*gpus, **request):
        driver.load_driver(*gpus)
        results = node_run.run(replace(BRIEF, **request), str(driver.root))
        speeds.judge([results])
        return results

    return run


def verdicts(results):
    return [result.verdict for result in results]


def touched(driver):
    return sorted(int(path.name[-1]) for path in driver.root.glob("touched-*"))


def run_gpu_pod(driver, *device_ids):
    uid = driver.run_pod("trainer")
    driver.write(checkpoints.DEVICES[1:], checkpoints.devices({uid: list(device_ids)}))


def test_a_node_of_eight_passes_with_the_drivers_own_speeds_and_nothing_installed(driver):
    driver.load_driver(*[WITH_NVLINKS] * 8)
    results = call(node_run.run, BRIEF, str(driver.root))
    speeds.judge([results])
    assert [(result.verdict, result.reasons) for result in results] == [("pass", [])] * 8
    found = results[2].measurements
    assert (found.uuid, found.pci, found.nvlinks_up, found.xids) == (
        "GPU-2",
        "0000:c3:00.0",
        12,
        [],
    )
    assert (found.to_gpu_gb_s, found.from_gpu_gb_s, found.link_limit_gb_s) == (25, 26, 31.5)
    assert (found.within_gpu_gb_s, found.memory_limit_gb_s) == (1300, 1555.2)
    assert found.to_peers_gb_s == {f"GPU-{n}": 270 for n in range(8) if n != 2}
    assert 3 <= found.launch_p50_us <= found.launch_p99_us <= found.launch_p999_us
    assert 0 < found.feed_percent <= 100
    assert (found.lowest_clock_mhz, found.checked_gb > 0) == (1900, True)
    assert driver.holders() == []


FAULTS = {
    "a wrong computation": ({"wrong": cuda.IN_COMPUTE}, "wrong result: 1 of 4,096 threads"),
    "a flipped bit": ({"wrong": cuda.IN_MEMORY}, "wrong result: 1 of 131,072 words differ in its"),
    "a damaged copy": ({"wrong": cuda.IN_HOST_COPY}, "differ after a copy to the host and back"),
    "a slow link": ({"link_gb_s": 12, "generation": 3}, "12 GB/s is 38% of its link's limit"),
    "a narrow link": ({"link_gb_s": 13, "width": 8}, "has a link of x8, and can have x16"),
    "slow memory": ({"memory_gb_s": 700}, "45% of its memory's limit"),
    "a slow GPU": ({"compute_ms": 60}, "67% of its model's median in this node"),
    "a slow peer": ({"peer_gb_s": 100}, "slow copies to its fastest peer: 100 GB/s"),
    "a dead NVLink": ({"nvlinks_down": 1 << 3}, "11 NVLinks up, where a peer has 12: links 3"),
    "error 802": ({"init_error": 802}, "(CUDA_ERROR_SYSTEM_NOT_READY): the fabric manager is"),
    "error 803": ({"init_error": 803}, "803 (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH): libcuda.so.1 and"),
    "no compiler": ({"module_error": 221}, "install libnvidia-ptxjitcompiler.so.1"),
    "a kernel's error": ({"launch_error": 700}, "cuStreamSynchronize failed with error 700"),
    "prohibited mode": ({"context_error": 46, "compute_mode": 2}, "--compute-mode=DEFAULT"),
    "no kernel runs": ({"does_nothing": cuda.KERNELS}, "reports success, but ran 0 of 101"),
    "no copy is made": ({"does_nothing": cuda.COPIES}, "differ after a copy to the host"),
    "no call does anything": ({"does_nothing": cuda.EVERYTHING}, "success, but sees 0 of 1 GPUs"),
    "CUDA lacks it": ({"present": 0}, "error 100"),
    "a crash": ({"crashes": cuda.IN_COMPUTE}, "has crashed"),
    "an Xid": ({"xid": 48}, "Xid 48 during the test: a double-bit ECC error"),
    "a power brake": ({"reasons": 0x80}, "its hardware slowed it under load: power-brake"),
    "ECC errors": ({"uncorrected": 2}, "uncorrected ECC errors: 2"),
}


@pytest.mark.parametrize(("fault", "named"), FAULTS.values(), ids=FAULTS)
def test_a_fault_fails_its_gpu_by_name_and_no_other(tested, fault, named):
    results = tested(WITH_NVLINKS, {**WITH_NVLINKS, **fault}, WITH_NVLINKS)
    assert verdicts(results) == ["pass", "fail", "pass"]
    assert named in " ".join(results[1].reasons)


def test_a_hang_in_cuda_or_in_nvml_costs_only_that_gpus_result(tested, driver):
    hangs = [{"hangs": cuda.IN_INIT}, {"hangs": cuda.IN_COMPUTE}, {"hang": 1}]
    results = tested(*hangs, {}, patience_s=3)
    assert verdicts(results) == ["fail", "fail", "fail", "pass"]
    assert all("it hangs" in result.reasons[0] for result in results[:3])
    assert results[1].measurements.to_gpu_gb_s == 25
    assert driver.holders() == []


def test_a_damaged_copy_between_peers_fails_both_and_the_rest_are_unknown(tested):
    results = tested({"wrong": cuda.IN_PEER_COPY}, {}, {})
    assert verdicts(results) == ["fail", "fail", "unknown"]
    assert results[0].reasons[0].startswith("in a copy to GPU-1: a wrong result: 1 of")


NOT_TESTED = {
    "a V100": ({"capability": 70}, "unknown", "compute capability is 7.0"),
    "MIG": ({"mig": 1}, "unknown", "MIG mode"),
    "no list of processes": ({"pid": NO_PERMISSION}, "unknown", "does not say who uses it"),
    "a compute context": ({"pid": 4711}, "busy", "compute context, of process 4711"),
    "a context of unknown size": ({"pid": 4711, "memory": 0}, "busy", "process 4711"),
    "a hidden process": ({"busy": 40}, "busy", "40% busy"),
    "exclusive mode": ({"context_error": 46, "compute_mode": 3}, "busy", "exclusive mode"),
}


@pytest.mark.parametrize(("state", "verdict", "named"), NOT_TESTED.values(), ids=NOT_TESTED)
def test_a_gpu_that_is_in_use_or_unsupported_gets_no_context(tested, driver, state, verdict, named):
    results = tested(state, {})
    assert (verdicts(results), touched(driver)) == ([verdict, "pass"], [1])
    assert named in results[0].reasons[0]


@pytest.mark.parametrize(
    "state",
    [
        {"module_error": 222},
        {"top_generation": NOT_SUPPORTED},
        {"uncorrected": UNKNOWN},
        {"xid": NO_PERMISSION},
        {"reasons": UNKNOWN},
    ],
)
def test_what_cannot_be_judged_does_not_pass(tested, state):
    assert verdicts(tested(state)) == ["unknown"]


@pytest.mark.parametrize(
    "states",
    [
        [{"xid": NOT_SUPPORTED}],
        [{"sram_threshold": NO_PERMISSION}],
        [{"xid": 13}],
        [{"width": 8, "link_gb_s": 13, "virtualization": 1, "reasons": 0x4}],
        [{"peer_gb_s": 0}, {"peer_gb_s": 0}],
        [{}, {"model": 1, "compute_ms": 90}],
        [{"compute_mode": 3}, {"compute_mode": 3}],
    ],
    ids=[
        "no events",
        "no root",
        "a program's Xid",
        "a cloud's",
        "no peer access",
        "two",
        "exclusive",
    ],
)
def test_what_is_so_by_design_passes(tested, states):
    assert verdicts(tested(*states)) == ["pass"] * len(states)


def test_a_gpu_that_has_fallen_off_the_bus_fails(tested, driver):
    driver.write("proc/driver/nvidia/gpus/0000:c2:00.0/information", "Device Minor: \t6\n")
    assert verdicts(tested({}, {"handle": LOST})) == ["pass"], "a container was not given it"
    driver.write("dev/nvidia6", "")
    _, lost = tested({}, {"handle": LOST})
    assert (lost.verdict, lost.measurements.uuid) == ("fail", "0000:c2:00.0")


@pytest.fixture
def as_root(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)


@pytest.mark.parametrize(
    ("device_id", "free"), [("GPU-1", [0]), ("GPU-0::3", [1]), ("nvidia7", [1]), ("odd-7", [])]
)
def test_a_gpu_that_a_pod_was_allocated_is_not_touched(tested, driver, as_root, device_id, free):
    run_gpu_pod(driver, device_id)
    results = tested({}, {})
    assert verdicts(results) == ["pass" if n in free else "busy" for n in range(2)]
    assert touched(driver) == free
    assert "the pod jobs/trainer" in str([result.reasons for result in results])


def test_without_root_no_gpu_of_a_node_with_pods_is_touched(tested, driver, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert verdicts(tested({})) == ["pass"]
    (driver.root / "touched-0").unlink()
    driver.run_pod("web")
    assert (verdicts(tested({})), touched(driver)) == (["unknown"], [])


def test_a_slurm_job_keeps_the_test_away_unless_it_is_the_tests_own(tested, driver):
    driver.write(f"{SLURM}/cgroup.events", "populated 1\n")
    driver.write(f"{SLURM}/job_47/cgroup.events", "populated 1\n")
    driver.write("proc/self/cgroup", "0::/system.slice/slurmstepd.scope/job_4/step_0\n")
    [result] = tested({})
    assert (result.verdict, touched(driver)) == ("busy", [])
    assert "the Slurm job 47" in result.reasons[0]
    driver.write("proc/self/cgroup", "0::/system.slice/slurmstepd.scope/job_47/step_0\n")
    assert verdicts(tested({})) == ["pass"]


def once_touched(driver, action):
    def wait_and_act():
        while not touched(driver):
            time.sleep(0.01)
        action()

    threading.Thread(target=wait_and_act, daemon=True).start()


@pytest.mark.parametrize("user", ["a pod", "a process"])
def test_a_burn_in_gives_way_to_whoever_comes(tested, driver, as_root, user):
    if user == "a pod":
        once_touched(driver, lambda: run_gpu_pod(driver, "GPU-0"))
    else:
        once_touched(driver, lambda: driver.load_driver({"pid": 4711}))
    assert verdicts(tested({}, stress_s=3600)) == ["busy"]


def test_a_burn_in_sleeps_while_its_gpu_computes(tested):
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    assert verdicts(tested({"compute_ms": 1000})) == ["pass"]
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 0.5


def test_a_link_that_goes_down_under_load_fails_a_lone_gpu(tested, driver):
    once_touched(driver, lambda: driver.load_driver({**WITH_NVLINKS, "nvlinks_down": 1 << 5}))
    [result] = tested(WITH_NVLINKS, stress_s=1)
    assert result.reasons == ["its NVLink 5 went down during the test"]


@pytest.mark.parametrize("ending", ["its reader goes", "it is killed"])
def test_a_burn_in_leaves_no_process_behind(driver, ending):
    driver.load_driver({}, {})
    burn_in = node_run.run.bind(replace(BRIEF, stress_s=3600), str(driver.root))
    command, stdin = bundle.command_and_stdin(burn_in)
    command = "exec " + command.replace(bundle.NODE_PYTHON, sys.executable, 1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, shell=True, text=True, **pipes) as running:
        running.stdin.write(stdin)
        running.stdin.close()
        while len(touched(driver)) < 2:
            assert running.poll() is None
            time.sleep(0.01)
        running.stdout.close() if ending == "its reader goes" else running.kill()
        running.wait(60)
    deadline = time.monotonic() + 30
    while driver.holders():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_copies_are_timed_from_a_near_cpu_and_from_the_farthest_node(tested, driver):
    near, far = sorted(os.sched_getaffinity(0))[:2]
    layout = {0: (near, "10 12 32"), 1: (4095, "12 10 32"), 2: (far, "32 32 10")}
    for number, (cpu, distances) in layout.items():
        driver.write(f"sys/devices/system/node/node{number}/cpulist", f"{cpu}\n")
        driver.write(f"sys/devices/system/node/node{number}/distance", f"{distances}\n")
    driver.write("sys/bus/pci/devices/0000:c1:00.0/numa_node", "0\n")
    found = tested({"far_cpu": far})[0].measurements
    assert (found.cpu, found.cpu_is_near) == (near, True)
    assert (found.to_gpu_gb_s, found.far_to_gpu_gb_s) == (25, 20)

    held = checkpoint_with(near)
    driver.write("var/lib/kubelet/cpu_manager_state", held)
    found = tested({"far_cpu": far})[0].measurements
    assert (found.cpu != near, found.cpu_is_near) == (True, False)


def checkpoint_with(cpu):
    return f'{{"policyName": "static", "entries": {{"a": {{"main": "{cpu}"}}}}}}'


@pytest.mark.skipif(os.geteuid(), reason="chroot needs root")
def test_it_works_where_only_the_operators_root_has_the_devices(driver):
    driver.load_driver({}, {})
    driver.hide_devices_from_the_host()
    assert verdicts(call(node_run.run, BRIEF, str(driver.root))) == ["pass", "pass"]


def test_a_driver_without_its_compute_library_says_so(tested, driver):
    driver.cuda.unlink()
    [result] = tested({})
    assert (result.verdict, "CUDA does not load" in result.reasons[0]) == ("fail", True)


def test_a_driver_that_is_not_loaded_is_named(driver):
    with pytest.raises(NodetuneError, match="there is no NVIDIA driver"):
        node_run.run(BRIEF, str(driver.root))
