"""A rollout judges a changed host on what is in force, and not on the changes that still wait."""

import pytest

from nodetune.checking import runner
from nodetune.model import paths
from nodetune.model.errors import InputError
from nodetune.node.apply.scheduling import schedule
from nodetune.node.probes import gpu_access
from tests.verify.stand_in_host import StandInHost

GATE = ["--nodetune-quick", "-m", "not workload and not gpu"]


def apply(node, **tables):
    """Make the changes that may be made now, and return the knobs of the others."""
    node.apply(**tables)
    desired = node.desired(**tables)
    return {step.knob.name for step in schedule(node.platform(), desired) if step.later}


def verdicts(host, **keywords):
    checks = runner.verify(host, None, GATE, **keywords)["checks"]
    return {check["id"]: check["status"] for check in checks}


def failures(host, **keywords):
    checks = runner.verify(host, None, GATE, **keywords)["checks"]
    return {check["id"]: check["detail"] for check in checks if check["status"] == "fail"}


@pytest.fixture
def busy(node):
    """An untuned node with a GPU pod, under which the runtime is not restarted to open NRI."""
    node.write("/proc/interrupts", "".join(f"{n}: 0 PCI-MSI eth{n}\n" for n in (24, 25, 26)))
    node.run_pod(gpu=True)
    host = StandInHost(node)
    host.audit["agent"] = "degraded"
    return host


@pytest.mark.parametrize(
    "tables",
    [
        {},
        {"containers": {"memlock": "unlimited"}, "kubelet": {"config": {"maxPods": 50}}},
        {"kernel": {"args": ["nosmt"]}},
    ],
)
def test_pending_changes_fail_a_plain_verify_and_not_a_rollouts_checks(busy, tables):
    pending = apply(busy.node, **tables)
    assert {"boot_args", "kubelet"} <= pending
    assert failures(busy, pending=pending) == {}
    assert len(busy.failures("-k", "no_reboot_is_pending or node_matches_its_plan")) == 2


def test_what_is_in_force_is_still_judged(busy):
    pending = apply(busy.node)
    busy.audit["kubelet_error"] = "refused"
    busy.node.write(f"{paths.UNIT_FOLDER}/{paths.RECORDER_UNIT}", "[Service]\n")
    assert set(failures(busy, pending=pending)) == {"kubelet_is_healthy", "node_matches_its_plan"}
    found = verdicts(busy, pending=pending)
    assert found["next_boot_keeps_the_kernel_arguments"] == "pass"
    assert "no_reboot_is_pending" not in found


def test_a_sites_check_waits_if_it_says_so_or_asks_for_the_plan(host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "test_site.py").write_text("""
import pytest
def test_of_the_workload(): assert False
def test_of_the_plan(tuned_node): assert False
@pytest.mark.needs_applied("boot_args")
def test_of_the_kernel(): assert False
@pytest.mark.needs_applied("sysctls")
def test_of_a_sysctl(tuned_node): assert False
""")
    site = runner.SiteChecks(folder, [])
    assert set(failures(host, site=site, pending=["boot_args"])) == {
        "of_the_workload",
        "of_a_sysctl",
    }
    assert len(failures(host, site=site)) == 4


def test_a_marker_that_names_no_knob_is_refused(tmp_path):
    source = 'import pytest\n@pytest.mark.needs_applied("reboot")\ndef test_a(): pass\n'
    (tmp_path / "test_site.py").write_text(source)
    with pytest.raises(InputError, match=r"names reboot; the knobs are .*boot_args"):
        runner.SiteChecks(tmp_path, [])


def test_the_gpu_access_probe_can_be_added_to_the_quick_checks(host):
    host.answers[gpu_access.probe] = [{"name": "a/b/c", "allowed": False}]
    assert failures(host) == {}
    assert list(failures(host, gpu_access=True)) == ["pods_still_reach_their_gpus"]
