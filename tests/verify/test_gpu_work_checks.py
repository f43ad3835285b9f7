"""The checks that make GPUs work, on stand-in measurements. The lab runs their probes."""

from dataclasses import replace

import pytest

from nodetune.checking import probe_calls, runner
from nodetune.fleet import bundle
from nodetune.node.bench import launch_probe
from nodetune.node.gpu.selftest.results import GpuMeasurements, GpuResult, Launches
from tests.verify.stand_in_host import answered

ALONE, STARVED = Launches(6, 8, 20, 96), Launches(6, 9, 9000, 25)
FED = launch_probe.LaunchProbe("GPU-0", 7, ALONE, critical=Launches(6, 9, 30, 95), control=STARVED)
SELF_TEST = "free_gpus_pass_their_self_test"
SITE_CHECK = """
def test_each_gpu_copies_fast_enough(gpu_probe):
    assert gpu_probe.gpus
    for gpu in gpu_probe.gpus:
        assert gpu.to_gpu_gb_s > 48
"""


def gpu(speed=55, verdict="pass"):
    found = GpuMeasurements("GPU-0", pci="0000:10:00.0", to_gpu_gb_s=speed, link_limit_gb_s=63)
    return GpuResult(found, verdict, [] if verdict == "pass" else ["a reason"])


@pytest.fixture
def verify(host):
    """Returns each check's status. `probes` then lists the probes that were run."""
    host.node.add_gpu()

    def run(*options, gpus=None, launches=FED, site=None):
        def answer(command, takes_s):
            is_the_test = command.endswith(bundle.command(probe_calls.gpu_test().call))
            run.probes.append("test" if is_the_test else "launches")
            return True, answered((gpus or [gpu()]) if is_the_test else launches), ""

        host.run, run.probes = answer, []
        checks = runner.verify(host, None, ["-k", "gpu_work or can_be_examined", *options], site)
        return {check["id"]: check["status"] for check in checks["checks"][1:]}

    return run


def test_gpus_work_only_when_asked_to(verify):
    assert (verify(), verify.probes) == ({}, [])
    assert (verify("--gpu-test", "--nodetune-quick"), verify.probes) == ({}, [])
    assert [*verify("--gpu-test").values()] == ["pass"] * 4
    assert verify.probes == ["test", "launches"]


@pytest.mark.parametrize(
    ("measured", "fails"),
    [
        ({"gpus": [gpu(), gpu(verdict="fail")]}, SELF_TEST),
        ({"gpus": [gpu(verdict="unknown")]}, SELF_TEST),
        ({"gpus": [gpu(speed=20)]}, SELF_TEST),
        (
            {"launches": replace(FED, control=replace(STARVED, feed_percent=90))},
            "launch_probe_sees_the_starved_control",
        ),
        (
            {"launches": replace(FED, alone=replace(ALONE, p999_us=9500))},
            "launches_from_an_isolated_cpu_are_more_prompt_than_the_control",
        ),
        (
            {"launches": replace(FED, critical=replace(ALONE, feed_percent=80))},
            "a_critical_cgroup_keeps_its_gpu_fed_beside_batch_load",
        ),
    ],
)
def test_each_check_fails_for_its_fault_alone(verify, measured, fails):
    statuses = verify("--gpu-test", **measured)
    assert [check for check in statuses if statuses[check] != "pass"] == [fails]
    assert statuses[fails] == "fail"


def test_with_every_gpu_busy_nothing_passes(verify):
    assert {*verify("--gpu-test", gpus=[gpu(verdict="busy")], launches=None).values()} == {"skip"}


@pytest.mark.parametrize(("speed", "status"), [(55, "pass"), (45, "fail")])
def test_a_sites_check_gets_the_figures_of_the_same_run(verify, tmp_path, speed, status):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/test_copies.py").write_text(SITE_CHECK)
    site = runner.SiteChecks(tmp_path / "site", [])
    statuses = verify("--gpu-test", gpus=[gpu(speed)], site=site)
    assert (statuses["each_gpu_copies_fast_enough"], verify.probes.count("test")) == (status, 1)
