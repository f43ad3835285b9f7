"""`--checks` and plain pytest, through the real command lines, on a stand-in node in a chroot."""

import json
import subprocess
import sys

import pytest

from nodetune.files.resources import shipped
from tests.release.chroot_node import HOST
from tests.release.conftest import tuned  # noqa: F401

CHECKS = """
def test_plan_is_readable(host, tuned_node):
    assert str(tuned_node.plan.isolated) in host.check_output("cat /etc/nodetune/plan.json")
    assert host.run("exit 42").rc == 42
def test_disk_is_healthy(host):
    assert host.run("cat /run/disk-is-healthy").succeeded
"""
# Sends testinfra's commands into the chroot.
BACKEND = """
from testinfra.backend.local import LocalBackend
LocalBackend.run = lambda self, *words: self.run_local("%s -c %s", {shell!r}, self.quote(*words))
"""


@pytest.fixture
def chroot(request):
    node = request.getfixturevalue("tuned")
    (node.root.parent / "site").mkdir()
    (node.root.parent / "site/test_site.py").write_text(CHECKS)
    return node


def test_verify_reports_a_sites_checks_after_ours(chroot, nodetune, tmp_path):
    done = nodetune("verify", chroot.inventory, "--quick", "--json", "--checks=site", cwd=tmp_path)
    checks = json.loads(done.stdout)["hosts"][HOST]["checks"]
    assert [(check["id"], check["status"]) for check in (checks[0], *checks[-2:])] == [
        ("node_can_be_examined", "pass"),
        ("plan_is_readable", "pass"),
        ("disk_is_healthy", "fail"),
    ]


def test_apply_fails_a_node_for_a_sites_check(request, nodetune, tmp_path):
    node = request.getfixturevalue("stock")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/test_site.py").write_text(CHECKS)
    options = ["--profile=tiers-only", "--yes", "--json", "--checks=site"]
    done = nodetune("apply", node.inventory, *options, cwd=tmp_path)
    error = json.loads(done.stdout)["hosts"][HOST]["error"]
    assert (done.returncode, "- disk_is_healthy: " in error) == (1, True)
    assert ("plan_is_readable" in error, "node_matches_its_plan" in error) == (False, False), error


def test_apply_refuses_a_broken_folder_before_it_changes_a_node(chroot, nodetune, tmp_path):
    (tmp_path / "site/test_broken.py").write_text("import unheard_of")
    before = chroot.persistent_files()
    done = nodetune("apply", chroot.inventory, "--yes", "--checks=site", cwd=tmp_path)
    assert (done.returncode, "unheard_of" in done.stderr) == (2, True)
    assert chroot.persistent_files() == before


def test_plain_pytest_runs_our_checks_and_a_sites_together(chroot, tmp_path):
    (tmp_path / "into_chroot.py").write_text(BACKEND.format(shell=str(chroot.shell)))
    command = [sys.executable, "-m", "pytest", "-p", "into_chroot", "-p", "no:cacheprovider"]
    command += [
        shipped("verify"),
        "site",
        "--hosts=local://",
        "--nodetune-quick",
        "-k",
        "sysctls or readable",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "2 passed" in done.stdout) == (0, True), done.stdout + done.stderr
