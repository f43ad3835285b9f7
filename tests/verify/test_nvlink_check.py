"""The NVLink check, on what the real pynvml reads from a stand-in for NVIDIA's library."""

import pytest

from nodetune.node.gpu.health import examination
from nodetune.node.gpu.health import faults as health
from tests.fleet.test_bundle import call
from tests.stand_ins.nvml import NOT_SUPPORTED, TO_A_GPU, UNKNOWN, StandInGpus
from tests.verify.stand_in_host import StandInHost
from verify import test_gpus as checks

SXM, CARD = {"nvlinks": 18}, {"nvlinks": 12, "nvlink_remote": TO_A_GPU}
DOWN = {"nvlinks_down": (1 << 18) - 1}
IN_A_VM = {"nvlinks": 6, "nvlink_remote": TO_A_GPU, "virtualization": 1}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    driver = StandInGpus(tmp_path_factory.mktemp("node"))
    driver.write("dev/kmsg", "4,0,0,-;Linux version 6.12\n")
    return driver


@pytest.fixture
def judge(driver, tmp_path):
    """Returns the check's status and detail."""
    for folder in ("run", "dev"):
        (tmp_path / folder).symlink_to(driver.root / folder)

    def run(gpus):
        driver.load_driver(*gpus)
        report, faults = examination.examine(str(tmp_path)), []
        try:
            checks.test_gpu_nvlinks_are_up(report, report.gpus, faults.extend, print)
        except pytest.skip.Exception as skip:
            return ("fail", "; ".join(faults)) if faults else ("skip", str(skip))
        return "fail" if faults else "pass", "; ".join(faults)

    return run


def test_verify_and_plan_name_the_gpu_whose_nvlinks_are_down(node, driver):
    driver.load_driver(*[SXM] * 7, SXM | DOWN)
    answer = call(examination.examine, str(driver.root))
    node.add_gpu()
    host = StandInHost(node)
    host.answers[examination.examine] = answer
    fault = "GPU 0000:c8:00.0 has 0 NVLinks up, where a peer has 18: links 0-17 are down"
    assert host.failures("-k", "nvlinks") == {"gpu_nvlinks_are_up": fault}
    assert health.faults([], answer) == [fault]


FAULTS = {
    "some links": ([SXM | {"nvlinks_down": 0b101100}, *[SXM] * 7], 1, "links 2-3,5 are down"),
    "two GPUs": ([*[SXM | DOWN] * 2, *[SXM] * 6], 2, "links 0-17 are down"),
    "most GPUs": ([*[SXM | DOWN] * 7, SXM], 7, "links 0-17 are down"),
    "one of four with no switch": ([CARD | DOWN, *[CARD] * 3], 1, "links 0-11 are down"),
    "a loose bridge": ([*[CARD | {"nvlinks_down": 0xF}] * 2, CARD, CARD], 2, "links 0-3 are down"),
    "withheld by one": ([{"nvlinks": NOT_SUPPORTED}, *[SXM] * 7], 1, "links 0-17 are down"),
    "unreadable": ([{"nvlinks": UNKNOWN}, *[SXM] * 7], 1, "cannot read the nvlinks"),
    "unreadable on all": ([{"nvlinks": UNKNOWN}] * 2, 2, "cannot read the nvlinks"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_gpu_with_fewer_nvlinks_than_its_peers_is_named(judge, fault):
    gpus, faulty, said = FAULTS[fault]
    status, detail = judge(gpus)
    assert (status, detail.count(said)) == ("fail", faulty), detail
    named = [number for number in range(1, 9) if f"0000:c{number}:00.0" in detail]
    assert named == list(range(1, faulty + 1))


def test_gpus_beside_an_nvswitch_fail_even_if_all_of_their_links_are_down(judge, tmp_path):
    (tmp_path / "sys/bus/pci/drivers/nvidia-nvswitch/0000:05:00.0").mkdir(parents=True)
    status, detail = judge([SXM | DOWN] * 8)
    assert (status, detail.count("beside an NVSwitch: links 0-17 are down")) == ("fail", 8)
    assert judge([SXM | DOWN | {"mig": 1}] * 8)[0] == "skip"


BY_DESIGN = {
    "switched": ([SXM] * 8, "pass"),
    "bridged": ([CARD] * 4, "pass"),
    "beside another model": ([CARD, CARD, {"model": 1}], "pass"),
    "no NVLink": ([{}] * 4, "skip"),
    "no bridge": ([CARD | DOWN] * 4, "skip"),
    "one pair bridged": ([CARD, CARD, CARD | DOWN], "skip"),
    "12 of 18 links wired": ([CARD | {"nvlinks": 18, "nvlinks_down": 0x30C30}] * 2, "skip"),
    "one in MIG mode": ([SXM | DOWN | {"mig": 1}, *[SXM] * 7], "skip"),
    "half of a mesh": ([IN_A_VM | {"nvlinks_down": bits} for bits in (3, 3, 1, 1)], "skip"),
}


@pytest.mark.parametrize("design", BY_DESIGN)
def test_nvlinks_that_are_absent_or_down_by_design_fail_nothing(judge, design):
    gpus, status = BY_DESIGN[design]
    assert judge(gpus)[0] == status
