"""Real pods, cgroups and units, beside a stand-in for the driver. The tests are steps, in order."""

import json

import pytest

from nodetune.model import paths
from tests.lab.node import SPIN, manifest
from tests.lab.saved_states import TUNED
from tests.stand_ins.nvml import FOLDER

ON_CPU_3 = f"taskset 8 sh -c '{SPIN}'"
HOST_PROCESSES = "$(find /sys/fs/cgroup/system.slice -name cgroup.procs | xargs cat)"
HELD = f"for p in {HOST_PROCESSES}; do ls -l /proc/$p/fd; done 2> /dev/null | grep {FOLDER}/state"
SAMPLED = "busybox wget -q -O- http://127.0.0.1:9478/metrics | grep 'busy_ratio{.*feeder'"


@pytest.fixture(scope="module")
def tuned(boot):
    return boot(TUNED)


@pytest.fixture(scope="module")
def load_driver(tuned, tmp_path_factory):
    return lambda *states: tuned.load_gpu_driver(tmp_path_factory.mktemp("driver"), *states)


def gpu(lab, command, *options):
    done = lab.tool("nodetune", "gpu", command, lab.inventory, *options)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    return done.stdout


def test_with_no_gpu_it_says_so(tuned):
    found = json.loads(gpu(tuned, "diagnose", "--json"))
    assert (found["gpus"], found["notes"]) == ({}, {"lab-node": "it has no NVIDIA GPU"})
    assert "nodetune.io/tuned=true" in tuned.run(f"cat {paths.FEATURES}")


def test_tiers_hold_without_the_driver_and_sampling_starts_with_it(tuned, load_driver):
    neighbours = f"for n in 1 2 3 4; do {ON_CPU_3} & done; wait"
    tuned.start_pods(
        manifest("feeder", ON_CPU_3, NVIDIA_VISIBLE_DEVICES="GPU-0"),
        manifest("neighbours", neighbours, "batch", {"requests": {"cpu": "500m"}}),
    )
    assert tuned.first_act("feeder")[0] == 10000
    tuned.wait_for(f"journalctl -u {paths.GPU_UNIT} | grep 'NVML does not start'")
    load_driver({}, {})
    tuned.wait_for(SAMPLED)
    assert tuned.run(HELD)


def test_a_gpu_pod_is_starved_with_tiers_off_and_not_with_them_on(tuned):
    def verdict():
        found = json.loads(gpu(tuned, "diagnose", "--window=15", "--json"))["gpus"]["GPU-0"]
        print(found["evidence"])
        return found["verdict"]

    tuned.run("nodetune-node off")
    assert "nodetune.io/tuned=false" in tuned.run(f"cat {paths.FEATURES}")
    assert verdict() == "cpu-starved"
    tuned.run("nodetune-node on")
    tuned.wait_for(SAMPLED)
    tuned.run("sleep 20")
    assert verdict() == "cpu-bound"
    assert {"default/feeder-lab-node", "critical", "25%"} <= set(gpu(tuned, "top").split())


def test_the_unit_samples_through_device_nodes_that_only_the_operators_root_has(tuned):
    control = "/run/nvidia/driver/dev/nvidiactl"
    tuned.run(f"mkdir -p {control}; mv /{FOLDER}/state {control}")
    tuned.run(f"systemctl restart {paths.GPU_UNIT}")
    tuned.wait_for(SAMPLED)
    tuned.run(f"mv {control}/state /{FOLDER}; rmdir {control}")
    tuned.run(f"systemctl restart {paths.GPU_UNIT}")
    tuned.wait_for(SAMPLED)


def test_the_driver_is_closed_when_the_last_gpu_pod_ends(tuned):
    assert tuned.run(HELD)
    tuned.remove_pods()
    tuned.wait_for(f"! {HELD}", 60)


def test_each_gpu_check_passes_and_then_fails_for_its_fault(tuned, load_driver):
    def failed():
        options = ["--hosts=ssh://lab-node", f"--ssh-config={tuned.ssh_config}", "-rfs", "-vv"]
        done = tuned.tool("pytest", "verify/test_gpus.py", *options)
        assert "skipped" not in done.stdout, done.stdout
        lines = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
        return [line.partition("::test_")[2].partition("[")[0] for line in lines]

    # The kernel lets a container open the null device, and not NVIDIA's.
    pod = "mknod /dev/nvidia0 c {}; touch /notes/$NAME.ready; sleep 99999"
    tuned.start_pods(manifest("kept", pod.format("1 3"), NVIDIA_VISIBLE_DEVICES="GPU-0"))
    tuned.show_gpus_on_the_bus("c1", "c2")
    load_driver({"nvlinks": 4}, {"nvlinks": 4})
    tuned.nodetune("apply", "--yes")
    assert failed() == []

    tuned.start_pods(manifest("lost", pod.format("195 0"), NVIDIA_VISIBLE_DEVICES="GPU-1"))
    load_driver(
        {"width": 8, "uncorrected": 1, "nvlinks": 4},
        {"reasons": 0x8, "remap_pending": 1, "nvlinks": 4, "nvlinks_down": 1},
    )
    tuned.run("echo 'NVRM: Xid (PCI:0000:c1:00): 79, GPU has fallen off the bus.' > /dev/kmsg")
    tuned.run(f"systemctl stop {paths.GPU_UNIT}; rm {paths.FEATURES}")
    tuned.show_gpus_on_the_bus("c1", "c2", "c3")
    assert failed() == [
        "gpu_sampler_is_running",
        "node_labels_match_its_state",
        "every_pci_gpu_is_visible_to_nvml",
        "gpu_links_are_at_full_width",
        "gpu_nvlinks_are_up",
        "gpus_have_no_hardware_slowdown",
        "gpus_have_no_uncorrected_ecc_errors",
        "gpu_memory_needs_no_repair",
        "gpus_have_logged_no_hardware_xid",
        "pods_still_reach_their_gpus",
    ]
    warnings = " ".join(tuned.nodetune("plan")["warnings"])
    faults = ("c3:00.0", "x8", "slowdown", "NVLinks", "Xid 79")
    assert [fault for fault in faults if fault not in warnings] == []
