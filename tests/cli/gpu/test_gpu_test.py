"""`nodetune gpu test` as a user runs it, with the stand-in for the driver on the library path."""

import json
import os
from pathlib import Path

import pytest

from nodetune.node.gpu.selftest import node_run
from nodetune.node.gpu.selftest.results import GpuMeasurements, GpuResult
from tests.stand_ins import cuda
from tests.stand_ins.fleet import StandInFleet
from tests.stand_ins.gpu_server import StandInServer

SAVED = Path(__file__).parents[2] / "formats/v1/gpu-test.json"
pytestmark = pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="it has a real driver")


@pytest.fixture
def gpu_test(nodetune, driver):
    def run(gpus, *options):
        driver.load_driver(*gpus)
        environment = {**os.environ, "LD_LIBRARY_PATH": str(driver.library.parent)}
        return nodetune("gpu", "test", "--quick", *options, env=environment)

    return run


def test_with_no_driver_it_says_so_in_one_line(nodetune):
    done = nodetune("gpu", "test")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "there is no NVIDIA driver" in done.stderr


def test_healthy_gpus_exit_0_and_a_later_run_is_judged_by_their_output(gpu_test, tmp_path):
    done = gpu_test([{}, {}], "--json")
    host = json.loads(done.stdout)["hosts"]["local"]
    assert (done.returncode, host["error"], list(host["gpus"])) == (0, None, ["GPU-0", "GPU-1"])
    first = host["gpus"]["GPU-0"]
    assert (first["verdict"], first["reasons"]) == ("pass", [])
    assert first["measurements"]["to_gpu_gb_s"] == 25

    (tmp_path / "before.json").write_text(done.stdout)
    done = gpu_test([{}, {"link_gb_s": 23}], "--baseline", tmp_path / "before.json")
    assert done.returncode == 1
    assert "23 GB/s is 92% of the baseline (25), and 95% is due" in done.stdout


def test_the_odd_gpu_comes_first_in_the_terminal_and_on_the_page(gpu_test, tmp_path):
    gpus = [{}, {"pid": 4711}, {"compute_ms": 80}, {}]
    done = gpu_test(gpus, "--html", tmp_path / "gpus.html")
    rows = [line.split() for line in done.stdout.splitlines()[1:5]]
    assert [row[1:3] for row in rows] == [
        ["2", "fail"],
        ["1", "busy"],
        ["0", "pass"],
        ["3", "pass"],
    ]
    assert [cell for row in rows for cell in row if cell.endswith("!")] == ["161!"]
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "4 GPUs: 1 fail, 1 busy, 2 pass")
    page = (tmp_path / "gpus.html").read_text()
    assert (page.count('class="slow"'), "Stand-in &#34;GPU&#34;" in page) == (1, True)


def test_a_busy_gpu_alone_keeps_the_exit_status_from_0(gpu_test):
    assert gpu_test([{"pid": 4711}]).returncode == 1


def test_a_hang_is_waited_for_no_longer_than_the_timeout(gpu_test):
    done = gpu_test([{"hangs": cuda.IN_COMPUTE}], "--timeout=2")
    assert (done.returncode, "has not answered for 2 s" in done.stdout) == (1, True)


def result(uuid, speed):
    found = GpuMeasurements(uuid, 0, "0000:10:00.0", "H100", to_gpu_gb_s=speed, link_limit_gb_s=63)
    return GpuResult(found)


def test_over_ssh_hosts_are_judged_together_and_compare_takes_the_result(nodetune, node, tmp_path):
    speeds = {"a": 55, "b": 54, "c": 40}
    with StandInFleet(tmp_path) as fleet:
        for name, speed in speeds.items():
            fleet.add_node(name, node, results={node_run.run: [result(f"GPU-{name}", speed)]})
        fleet.add_node("d", node, errors={node_run.run: "there is no NVIDIA driver"})
        inventory = fleet.inventory(tmp_path / "hosts.py", {name: name for name in "abcd"})
        done = nodetune("gpu", "test", inventory, "--json")
    hosts = json.loads(done.stdout)["hosts"]
    verdicts = [gpu["verdict"] for host in hosts.values() for gpu in host["gpus"].values()]
    assert (done.returncode, verdicts) == (1, ["pass", "pass", "fail"])
    assert hosts["d"] == {"gpus": {}, "error": "there is no NVIDIA driver"}

    (tmp_path / "gpus.json").write_text(done.stdout)
    (tmp_path / "captures").mkdir()
    for name in "abcd":
        (tmp_path / f"captures/{name}.tar").write_bytes(StandInServer().as_tar())
    done = nodetune(
        "compare", tmp_path / "captures", "--gpu-test", tmp_path / "gpus.json", "--json"
    )
    compared = json.loads(done.stdout)
    [difference] = compared["differences"]
    assert (difference["key"], difference["hosts"]) == ("gpu_test.to_gpu_gb_s", {"c": 40})
    assert (done.returncode, list(compared["failed_checks"])) == (1, ["c", "d"])


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"gpus"', '"checks"', "holds no results of GPUs"),
        ('"to_gpu_gb_s": 25.0', '"to_gpu_gb_s": "25"', "holds no results of GPUs"),
        ('"to_gpu_gb_s": 25.0', '"to_gpu_gb_s": NaN', "holds no results of GPUs"),
        ('"pass"', '"Pass"', "holds no results of GPUs"),
        ('"pass"', '"fail"', "has no GPU that passed"),
        ('"version": 1', '"version": 2', "version 2"),
    ],
)
def test_a_bad_baseline_is_refused_before_any_gpu_is_used(nodetune, tmp_path, old, new, said):
    (tmp_path / "saved.json").write_text(SAVED.read_text().replace(old, new))
    done = nodetune("gpu", "test", "--baseline", tmp_path / "saved.json")
    assert (done.returncode, said in done.stderr, "driver" in done.stderr) == (2, True, False)
