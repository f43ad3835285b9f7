"""The GPU checks, on what the real pynvml reads from a stand-in for NVIDIA's library."""

import os

import pytest

from nodetune.node.gpu import nvml_process
from nodetune.node.gpu.health import examination
from nodetune.node.gpu.health import faults as health
from tests.fleet.test_bundle import call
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
from tests.verify.stand_in_host import StandInHost
from verify import test_gpus as checks

FIRST, SECOND = "0000:c1:00.0", "0000:c2:00.0"
LOADED = "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  570.86.15"
XID = "NVRM: Xid (PCI:0000:c2:00): "
FELL_OFF = f"{XID}79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
ASKS_FOR_RESET = (
    f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return StandInGpus(tmp_path_factory.mktemp("node"))


@pytest.fixture
def judge(driver, tmp_path, monkeypatch):
    """Returns what each check that does not pass says, with "skip: " before a skip's reason."""
    (tmp_path / "run").symlink_to(driver.root / "run")
    journalctl = tmp_path / "journalctl"
    journalctl.write_text(f"#!/bin/sh\ngrep NVRM {tmp_path}/journal\n")
    journalctl.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def run(*gpus, slots=(), log=(), first_record=0, journal=()):
        driver.load_driver(*gpus)
        addresses = [f"0000:c{n + 1}:00.0" for n in range(len(gpus))]
        for address, lanes in zip(addresses, slots, strict=False):
            port = tmp_path / f"sys/devices/pci0000:c0/port-of-{address}"
            (port / address).mkdir(parents=True)
            (port / "max_link_width").write_text(f"{lanes}\n")
            (tmp_path / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
            (tmp_path / "sys/bus/pci/devices" / address).symlink_to(port / address)
        (tmp_path / "dev").mkdir(exist_ok=True)
        (tmp_path / "journal").write_text("\n".join(journal))
        records = enumerate(["Linux version 6.12", *log], first_record)
        kmsg = "".join(f"4,{n},{n}000,-;{text}\n SUBSYSTEM=pci\n" for n, text in records)
        (tmp_path / "dev/kmsg").write_text(kmsg)
        return verdicts(examination.examine(str(tmp_path)), addresses)

    return run


def verdicts(report, addresses):
    def expect_none(faults):
        if faults:
            raise AssertionError("; ".join(faults))

    gpus, found = report.gpus, {}
    for name, check, arguments in (
        (
            "visible",
            checks.test_every_pci_gpu_is_visible_to_nvml,
            (report, addresses, gpus, expect_none, print),
        ),
        ("link", checks.test_gpu_links_are_at_full_width, (gpus, expect_none)),
        ("slowdown", checks.test_gpus_have_no_hardware_slowdown, (gpus, expect_none)),
        ("ecc", checks.test_gpus_have_no_uncorrected_ecc_errors, (gpus, expect_none)),
        ("repair", checks.test_gpu_memory_needs_no_repair, (gpus, expect_none)),
        ("xid", checks.test_gpus_have_logged_no_hardware_xid, (report, expect_none, print)),
    ):
        try:
            check(*arguments)
        except AssertionError as error:
            found[name] = str(error)
        except pytest.skip.Exception as skip:
            found[name] = f"skip: {skip}"
    return found


@pytest.mark.parametrize(
    "gpus",
    [
        [CLOUD_T4],
        [CLOUD_T4 | AT_A_T4S_CAP] * 4,
        [{"width": 8, "virtualization": NOT_SUPPORTED}],
        [{"corrected": 900, "uncorrected_ever": 2, "remapped": 2}],
        [CLOUD_T4 | {"retired": 3}],
    ],
    ids=["t4", "at-its-power-cap", "a10g", "rows-remapped-long-ago", "pages-retired-long-ago"],
)
def test_healthy_hardware_passes(judge, gpus):
    assert judge(*gpus) == {}


@pytest.mark.parametrize(
    ("state", "check", "said"),
    [
        ({"handle": LOST}, "visible", "does not see"),
        ({"handle": UNKNOWN}, "visible", "does not see"),
        ({"every_call": LOST}, "visible", "does not see"),
        ({"busy": LOST}, "visible", "is lost"),
        ({"busy": RESET_REQUIRED}, "visible", "is lost"),
        ({"recovery": 1}, "visible", "asks for a reset"),
        ({"width": 8}, "link", "a link of x8, and can have x16"),
        ({"width": NOT_SUPPORTED}, "link", "does not report the link width"),
        ({"reasons": 0x48}, "slowdown", "hardware-slowdown, hardware-thermal"),
        ({"reasons": NOT_SUPPORTED}, "slowdown", "does not report the clock reasons"),
        ({"uncorrected": 2}, "ecc", "uncorrected ECC errors: 2"),
        ({"sram_threshold": 1}, "ecc", "SRAM"),
        ({"uncorrected": UNKNOWN}, "ecc", "cannot read"),
        ({"remapped": 1, "remap_pending": 1}, "repair", "needs a reset to remap"),
        ({"remap_failed": 1}, "repair", "failed to remap"),
        ({"remapped": NO_PERMISSION}, "repair", "Insufficient Permissions"),
        (CLOUD_T4 | {"model": 1, "retirement_pending": 1}, "repair", "to retire a page"),
        ({"sram_threshold": UNKNOWN}, "ecc", "cannot read the sram worn out"),
        (CLOUD_T4 | {"model": 1, "retired": 61}, "repair", "retired 61 pages"),
    ],
)
def test_a_fault_fails_its_own_check_and_names_the_gpu(judge, state, check, said):
    [(failed, detail)] = judge({}, state).items()
    assert (failed, said in detail, detail.startswith("skip")) == (check, True, False), detail
    assert (SECOND in detail, FIRST in detail) == (True, False)


@pytest.mark.parametrize(
    ("state", "check"),
    [({"ecc_mode": 0}, "ecc"), ({"mig": 1}, "repair")],
)
def test_a_gpu_without_the_feature_neither_passes_nor_fails(judge, state, check):
    [(skipped, reason)] = judge({}, state).items()
    assert (skipped, reason.startswith("skip: "), SECOND in reason) == (check, True, True)


@pytest.mark.parametrize(
    ("widths", "slots", "in_a_vm", "passes"),
    [
        ([8], [32], 1, True),
        ([4], [], 1, False),
        ([8, 16], [], 1, False),
        ([8], [16], 0, False),
        ([8], [255], 0, True),
        ([8, 16], [8, 16], 0, True),
        ([8, 16], [16, 16], 0, False),
        ([8, 8], [16, 16], 0, True),
        ([4, 4], [16, 16], 0, False),
        ([1], [1], 0, True),
    ],
)
def test_a_link_is_held_against_its_slot_and_its_peers(judge, widths, slots, in_a_vm, passes):
    found = judge(*({"width": lanes, "virtualization": in_a_vm} for lanes in widths), slots=slots)
    assert list(found) == ([] if passes else ["link"])


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (FELL_OFF, 79),
        ("NVRM: GPU 0000:c2:00.0: GPU has fallen off the bus.", 79),
        (r"NVRM: The NVIDIA GPU 0000:c2:00.0\x0aNVRM: has\x0aNVRM: fallen off the bus and", 79),
        ("NVRM: Xid (0000:C2:00): 48, An uncorrectable double bit error (DBE)", 48),
        ("NVRM: Xid (PCI:0000:c2:00 GPU-I:05): 95, pid=7062, Uncontained: LTC TAG", 95),
        (f"{XID}119, pid=1, name=python, Timeout after 6s of waiting for RPC response", 119),
        (f"{XID}149, NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x004505c6)", 149),
        (ASKS_FOR_RESET, 154),
        (f"{XID}999, of a later driver", 999),
    ],
)
def test_a_hardware_xid_fails_and_names_the_gpu(judge, message, code):
    found = judge({}, {}, log=[LOADED, message, f"{XID}149, NETIR Nonfatal XC0 i0 Link 08"])
    assert found["xid"].startswith(f"GPU {SECOND} has logged Xid {code}: ")


def test_the_xids_of_applications_and_of_faults_since_cleared_pass(judge):
    log = [
        FELL_OFF,
        LOADED,
        f"{XID}13, pid=7, name=python, Graphics SM Warp Exception: Out Of Range Address",
        f"{XID}31, pid=7, name=python, Ch 00000008, intr 00000000. MMU Fault",
        f"{XID}43, pid=7, name=python, Ch 00000008",
        f"{XID}45, pid=7, name=python, Ch 00000010",
        ASKS_FOR_RESET,
        f"{XID}154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)",
    ]
    assert judge({}, {}, log=log) == {}


def test_what_the_ring_buffer_has_lost_is_taken_from_the_journal_or_fails(judge):
    assert "Xid 79" in judge({}, first_record=9000, journal=[LOADED, FELL_OFF])["xid"]
    assert judge({}, first_record=9000, journal=[LOADED]) == {}
    assert judge({}, first_record=9000)["xid"].startswith("the kernel's log no longer")


def test_a_hung_driver_fails_each_check_that_asks_it(judge, monkeypatch):
    for module in (examination, nvml_process):
        monkeypatch.setattr(module, "START_TIMEOUT_S", 0.3)
    found = judge({"hang": 1})
    assert list(found) == ["visible", "link", "slowdown", "ecc", "repair"]
    assert f"{FIRST}: the driver does not answer" in found["visible"]


def test_verify_and_plan_name_the_faults_that_one_command_finds(node, driver):
    driver.load_driver({"uncorrected": 1, "remap_pending": 1})
    driver.write("dev/kmsg", f"4,0,0,-;{FELL_OFF}\n")
    answer = call(examination.examine, str(driver.root))
    assert driver.holders() == []
    assert len(health.faults([FIRST, SECOND], answer)) == 4
    node.add_gpu()
    host = StandInHost.tuned(node)
    host.answers[examination.examine] = answer
    assert list(host.failures("-m", "gpu", "-k", "not reach")) == [
        "every_pci_gpu_is_visible_to_nvml",
        "gpus_have_no_uncorrected_ecc_errors",
        "gpu_memory_needs_no_repair",
        "gpus_have_logged_no_hardware_xid",
    ]
