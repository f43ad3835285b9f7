"""The real pynvml, against a stand-in for NVIDIA's library."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.text import Text

from nodetune.cli.gpu.report import fleet_view
from nodetune.cluster.report_schema import parse
from nodetune.fleet import bundle
from nodetune.fleet.gpus import diagnosis
from nodetune.fleet.gpus.sampling import FleetSamples
from nodetune.model.gpu import Gpu, read_gpus
from nodetune.node.gpu import nvml_process, on_demand, sampler
from nodetune.node.gpu.diagnosis.diagnosing import diagnose, mean
from nodetune.node.gpu.sampler import NO_GPU_PODS, Sampler
from nodetune.node.gpu.service import render
from tests.fleet.test_bundle import NODE_PYTHON, call
from tests.stand_ins import checkpoints
from tests.stand_ins.nvml import (
    AT_A_T4S_CAP,
    CLOUD_T4,
    LOST,
    NO_PERMISSION,
    NOT_SUPPORTED,
    RESET_REQUIRED,
    UNKNOWN,
    StandInGpus,
)

SERVICE = """
import sys
sys.path.insert(0, sys.argv[1] + "/nodetune-node")
from nodetune.model.profile import Gpus, Metrics, Profile
from nodetune.node.gpu.service import run
token = Metrics(token_file=sys.argv[1] + "/token")
run(Profile(metrics=token, gpu=Gpus(port=int(sys.argv[2]))), sys.argv[1])
"""


@pytest.fixture
def gpus(tmp_path):
    return StandInGpus(tmp_path)


@pytest.fixture
def sampling(gpus, monkeypatch):
    for name in ("PERIOD_S", "RETRY_S", "POD_SCAN_S"):
        monkeypatch.setattr(sampler, name, 0.05)
    taking = Sampler(None, str(gpus.root))

    def until(condition):
        deadline = time.monotonic() + 60
        while not condition(found := parse(json.dumps(taking.report(900)).encode())[0]):
            assert time.monotonic() < deadline, (taking.problem, found)
            taking.tick()
        return found

    def known(count, column="power_w"):
        def enough(gpu):
            return sum(getattr(sample, column) is not None for sample in gpu.samples) >= count

        return until(lambda found: found and all(map(enough, found)) and not taking.problem)

    yield SimpleNamespace(sampler=taking, until=until, known=known)
    taking.close()


@contextlib.contextmanager
def spinners(count):
    cpu = max(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        started = []
        for _ in range(count):
            started.append(
                stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            )
            stack.callback(started[-1].kill)
            os.sched_setaffinity(started[-1].pid, [cpu])
        yield [process.pid for process in started]


def test_gpus_with_odd_names_bus_ids_or_mig_are_read(gpus, sampling):
    mig = {"busy": NOT_SUPPORTED, "memory": NO_PERMISSION, "dram": NOT_SUPPORTED, "mig": 1}
    gpus.load_driver({"bad_name": 1, "busy": 0}, mig)
    gpus.run_pod("sliced", "MIG-1")
    odd, sliced = sampling.known(6)
    assert (odd.name, odd.pci, odd.samples[-1].gpu_busy) == (
        "Stand-in \ufffd\ufffd",
        "0000:c1:00.0",
        0,
    )
    last = sliced.samples[-1]
    assert (last.gpu_busy, last.memory_used_mib, last.dram_busy, last.power_w) == (
        None,
        None,
        None,
        300,
    )
    assert ([pod.name for pod in sliced.pods], odd.pods) == (["sliced"], [])
    assert diagnose(sliced.samples).verdict == "unknown"


def test_sampling_starts_when_the_driver_does(gpus, sampling):
    gpus.run_pod("early", "GPU-0")
    assert sampling.until(lambda _: "Driver Not Loaded" in str(sampling.sampler.problem)) == []
    gpus.load_driver({})
    assert sampling.known(1)[0].samples[-1].gpu_busy == 25


def test_the_tier_agent_never_loads_nvml():
    script = "import sys, nodetune.node.tiers.agent.service; sys.exit('pynvml' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_driver_is_held_only_while_a_pod_has_a_gpu(gpus, sampling):
    gpus.load_driver({})
    gpus.run_pod("device-plugin", "all", ["/dev/kmsg", "/dev/nvidia7"])
    for _ in range(5):
        sampling.sampler.tick()
    assert (gpus.holders(), sampling.sampler.problem) == ([], NO_GPU_PODS)
    gpus.run_pod("trainer", "GPU-0")
    sampling.known(1)
    assert len(gpus.holders()) == 1
    gpus.end_pod("trainer")
    sampling.until(lambda found: not found)
    assert gpus.holders() == []


def test_a_hung_driver_gives_unknown_samples_and_is_tried_again(gpus, sampling, monkeypatch):
    monkeypatch.setattr(nvml_process, "READ_TIMEOUT_S", 0.3)
    gpus.load_driver({})
    gpus.run_pod("trainer", "0")
    sampling.known(1)
    gpus.load_driver({"hang": 1})
    [gpu] = sampling.until(lambda _: sampling.sampler.problem == "the driver does not answer")
    assert gpu.samples[-1].gpu_busy is None
    gpus.load_driver({"busy": 77})
    sampling.until(lambda found: found[0].samples[-1].gpu_busy == 77)


def test_a_gpu_finds_its_pods_by_any_of_its_names(gpus, sampling):
    gpus.load_driver({"pid": os.getpid()}, {}, {}, {})
    gpus.run_pod("by-uuid", "GPU-0,GPU-1")
    gpus.run_pod("by-replica", "GPU-0::3")
    claimed = gpus.run_pod("by-minor", devices=["/dev/nvidia5"])
    uid = gpus.run_pod("privileged", devices=["/dev/kmsg", "/dev/nvidia4", "/dev/nvidia7"])
    gpus.run_pod("exporter", "all", devices=["/dev/nvidia4", "/dev/nvidia5"])
    gpus.write(checkpoints.DEVICES[1:], checkpoints.devices({uid: ["GPU-3"]}))
    gpus.write("var/lib/kubelet/dra_manager_state", checkpoints.claims({claimed: ["gpu-5"]}))
    found = sampling.known(3)
    assert [[pod.name for pod in gpu.pods] for gpu in found] == [
        ["by-replica", "by-uuid"], ["by-uuid"], ["by-minor"], ["privileged"],
    ]  # fmt: skip
    assert found[0].samples[-1].memory_mib_of_pods == {}


def test_a_gpu_finds_its_pods_by_the_ids_of_other_device_plugins(gpus, sampling):
    gpus.load_driver({}, {}, {})
    ids = {"bare": "nvidia7", "shared": "nvidia6/vgpu1", "by-address": "0000:c3:00.0"}
    by_pod = {gpus.run_pod(name): [device] for name, device in ids.items()}
    gpus.write(checkpoints.DEVICES[1:], checkpoints.devices(by_pod))
    found = sampling.known(1)
    assert [[pod.name for pod in gpu.pods] for gpu in found] == [[name] for name in ids]
    assert not any(gpu.may_be_held for gpu in found)


def test_beside_an_id_that_matches_no_gpu_none_is_shown_as_free(gpus, sampling):
    gpus.load_driver({})
    gpus.write(checkpoints.DEVICES[1:], checkpoints.devices({gpus.run_pod("a"): ["slice-9"]}))
    [gpu] = found = sampling.known(1)
    assert (gpu.pods, gpu.may_be_held) == ([], True)
    view = fleet_view(FleetSamples({"a": found}))
    assert list(view.renderables[0].columns[2].cells) == [Text("unknown")]


@pytest.mark.parametrize(
    ("problem", "counts"), [(NO_GPU_PODS, []), ("NVML does not start", [0]), (None, [1])]
)
def test_the_count_of_gpus_is_unknown_while_nvml_is_closed_on_purpose(problem, counts):
    served = text_string_to_metric_families(render([] if problem else [Gpu("GPU-0")], problem))
    series = [sample for family in served for sample in family.samples]
    assert [each.value for each in series if each.name == "nodetune_gpu_devices"] == counts


@pytest.mark.parametrize(
    ("state", "verdict"),
    [
        ({"busy": 30, "rx": 25_000}, "pcie-bound"),
        ({"busy": 30, "rx": 25_000, "gpm": 0}, "pcie-bound"),
        ({"busy": 30, "rx": 6_000, "width": 4}, "pcie-bound"),
        ({"busy": 98, "dram": 88}, "memory-bound"),
        ({"busy": 98, "reasons": 0x4}, "compute-bound"),
        ({"busy": 98, "reasons": 0x4, "clock": 900, "limit": 150_000}, "clock-limited"),
        ({"busy": 98, "gpm": 0}, "compute-bound"),
    ],
)
def test_the_drivers_figures_lead_to_the_right_verdict(gpus, sampling, state, verdict):
    gpus.load_driver(state)
    gpus.run_pod("trainer", "GPU-0")
    [gpu] = sampling.known(8)
    assert diagnose([s for s in gpu.samples if s.power_w]).verdict == verdict


def test_a_power_cap_limits_the_clock_only_where_it_was_lowered(gpus, sampling):
    capped = CLOUD_T4 | AT_A_T4S_CAP
    gpus.load_driver(capped, capped | {"limit": 60_000}, capped | {"reasons": 0x24})
    gpus.run_pod("trainer", "GPU-0")
    last = [gpu.samples[-1] for gpu in sampling.known(1)]
    assert [(s.clock_limited, s.power_limit_w) for s in last] == [(0, 70), (100, 60), (100, 70)]


def test_work_that_utilization_misses_is_sampled(gpus, sampling):
    without = dict.fromkeys(("encoder", "decoder", "burst"), NOT_SUPPORTED)
    gpus.load_driver({"busy": 0, "encoder": 80, "decoder": 30}, {"busy": 0, "burst": 60}, without)
    gpus.run_pod("transcoder", "GPU-0")
    last = [gpu.samples[-1] for gpu in sampling.known(2)]
    assert [(s.gpu_busy, s.gpu_peak, s.encoder_busy, s.decoder_busy) for s in last] == [
        (0, 0, 80, 30), (0, 60, 0, 0), (25, None, None, None),
    ]  # fmt: skip
    assert last[2].memory_busy == 20


def test_a_lost_gpu_is_told_from_one_that_reports_no_utilization(gpus, sampling):
    gpus.load_driver({}, {}, {})
    gpus.run_pod("trainer", "GPU-0")
    sampling.known(1)
    gpus.load_driver({"every_call": LOST}, {"busy": RESET_REQUIRED}, {"busy": NOT_SUPPORTED})
    found = sampling.until(lambda found: all(g.samples[-1].gpu_busy is None for g in found))
    assert [gpu.samples[-1].lost for gpu in found] == [True, True, False]


@pytest.mark.parametrize("handle", [0, UNKNOWN])
def test_a_gpu_that_vanishes_under_its_pod_keeps_its_history(gpus, sampling, handle):
    gpus.load_driver({})
    gpus.run_pod("trainer", "GPU-0")
    sampling.known(2)
    gpus.load_driver({"every_call": UNKNOWN, "handle": handle})
    [gpu] = sampling.until(lambda found: found[0].samples[-1].lost)
    assert (gpu.uuid, gpu.pods[0].name, mean(gpu.samples, "gpu_busy")) == ("GPU-0", "trainer", 25)


def test_a_pods_real_cpu_wait_is_joined_to_its_gpu(gpus, sampling):
    gpus.load_driver({}, {})
    with spinners(4) as pids, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as sleeper:
        gpus.run_pod("starved", "GPU-0", threads=pids[:1])
        gpus.run_pod("asleep", "GPU-1", threads=[sleeper.pid])
        starved, asleep = sampling.known(15, "cpu_wait")
    assert mean(starved.samples, "cpu_wait") > 50 > mean(starved.samples, "cpu_busy") > 0
    assert (asleep.samples[-1].cpu_wait, asleep.samples[-1].cpu_busy) == (0, 0)


# A trainer that only waits, while its loaders share one CPU.
TRAINER = """
import os, sys
device = open(sys.argv[1], "w")
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
trainer = os.getpid()
for _ in range(4):
    if os.fork() == 0:
        while os.getppid() == trainer:
            pass
        os._exit(0)
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("has_the_device_open", [True, False])
def test_a_gpu_that_no_pod_holds_is_judged_by_its_processes_trees(
    gpus, monkeypatch, has_the_device_open
):
    monkeypatch.setattr(sampler, "PERIOD_S", 0.1)
    (gpus.root / "dev").mkdir()
    device = gpus.root / ("dev/nvidia0" if has_the_device_open else "of-another-namespace")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TRAINER, device], **pipes) as trainer:
        trainer.stdout.readline()
        gpus.load_driver({"pid": trainer.pid}, {})
        used, unused = read_gpus(on_demand.samples(5, 2, True, str(gpus.root)))
    assert (unused.processes, mean(unused.samples, "cpu_wait")) == ([], None)
    found = diagnosis.judge(used)
    if has_the_device_open:
        assert [named.split()[0] for named in used.processes] == [str(trainer.pid)]
        assert (found.verdict, 0 < mean(used.samples, "cpu_cores") < 1.2) == ("cpu-starved", True)
        assert ("--cpus-per-task" in found.advice, "pod" in found.advice) == (True, False)
    else:
        assert (used.processes, found.verdict) == ([], "unknown")


def test_history_is_bounded(gpus, sampling, monkeypatch):
    monkeypatch.setattr(sampler, "HISTORY", 3)
    gpus.load_driver({})
    gpus.run_pod("trainer", "GPU-0")
    first = sampling.known(3)[0].samples[-1]
    assert len(sampling.until(lambda found: first not in found[0].samples)[0].samples) == 3


def test_sampling_on_demand_needs_no_install_and_closes_nvml(gpus):
    arguments = {"history_s": 5, "sample_s": 0, "without_pods": True, "root": str(gpus.root)}
    absent = call(on_demand.samples, **arguments)
    assert (absent["gpus"], absent["problem"]) == ([], "NVML does not start (Driver Not Loaded)")
    gpus.load_driver({}, {"width": 8})
    found = read_gpus(call(on_demand.samples, **arguments))
    assert gpus.holders() == []
    assert [gpu.samples[-1].link_width for gpu in found] == [16, 8]


def test_the_service_serves_what_it_knows_to_those_with_the_token(gpus):
    gpus.load_driver({}, {"busy": NOT_SUPPORTED})
    gpus.run_pod("trainer", "GPU-0")
    gpus.write("token", "secret\n")
    (gpus.root / "nodetune-node").write_bytes(bundle.zipapp())
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def get(path, token="secret"):
        headers = {"Authorization": f"Bearer {token}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=headers)
        return opener.open(request).read().decode()

    with contextlib.ExitStack() as stack:
        command = [NODE_PYTHON, "-IS", "-c", SERVICE, gpus.root, str(port)]
        stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        for _ in range(300):
            time.sleep(0.1)
            with contextlib.suppress(OSError):
                if "nodetune_gpu_busy_ratio{" in (text := get("/metrics")):
                    break
        metrics = {family.name: family.samples for family in text_string_to_metric_families(text)}
        [busy] = metrics["nodetune_gpu_busy_ratio"]
        wanted = {"UUID": "GPU-0", "pod": "trainer", "namespace": "jobs", "container": "main"}
        assert (busy.value, busy.labels | wanted) == (0.25, busy.labels)
        assert len(metrics["nodetune_gpu_power_watts"]) == 2
        assert read_gpus(json.loads(get("/samples?seconds=60")))[0].samples[-1].gpu_busy == 25
        for path, token, status in (
            ("/samples", "wrong", 401),
            ("/samples?seconds=x", "secret", 400),
        ):
            with pytest.raises(urllib.error.HTTPError, match=str(status)):
                get(path, token)


@pytest.mark.skipif(os.geteuid() != 0, reason="chroot needs root")
def test_device_nodes_that_are_only_under_the_operators_root_are_opened(gpus, sampling):
    gpus.load_driver({})
    gpus.hide_devices_from_the_host()
    gpus.run_pod("trainer", "GPU-0")
    assert sampling.known(2)[0].samples[-1].gpu_busy == 25


def test_a_sampler_that_may_not_enter_the_operators_root_says_so(gpus, sampling, monkeypatch):
    monkeypatch.setattr(os, "chroot", Mock(side_effect=PermissionError))
    gpus.load_driver({})
    gpus.hide_devices_from_the_host()
    gpus.run_pod("trainer", "GPU-0")
    sampling.until(lambda _: "may not enter /run/nvidia/driver" in (sampling.sampler.problem or ""))


def test_a_library_that_cannot_be_loaded_is_named(gpus, sampling):
    gpus.library.write_text("half of a download")
    gpus.run_pod("trainer", "GPU-0")
    sampling.until(lambda _: "NVML does not start" in (sampling.sampler.problem or ""))
    assert str(gpus.library) in sampling.sampler.problem
