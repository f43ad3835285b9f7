"""Baking a stand-in's files. tests/lab boots what comes of a real root."""

import json
import resource
import shutil
from pathlib import Path

import pytest

from nodetune.fleet import baking, captures
from nodetune.fleet.host_config import HostConfig
from nodetune.model import paths
from nodetune.model.errors import InputError
from nodetune.node.apply import mounted_image
from nodetune.node.apply.reads import reads_for
from nodetune.node.boot.grub_files import CONFIG as GRUB_CONFIG
from nodetune.node.platform import Platform
from tests.stand_ins.fleet import StandInFleet
from tests.stand_ins.node import CHECKPOINT

CAPTURE = Path(__file__).parents[1] / "formats/v1/capture.tar.gz"
DROP_IN = "/etc/kubernetes/kubelet.conf.d/90-nodetune.conf"


def contents(root):
    return {
        str(path.relative_to(root)): (
            path.lstat().st_mode,
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in root.rglob("*")
    }


@pytest.fixture
def bake(nodetune, node):
    def run(*options, root=node.root, expect=0, **how):
        done = nodetune("bake", "--root", root, "--json", *options, **how)
        assert done.returncode == expect, done.stdout + done.stderr
        return json.loads(done.stdout)["hosts"][str(root)]

    return run


@pytest.fixture
def failed_checks(nodetune, node):
    def run(*options):
        done = nodetune("verify", "--root", node.root, "--json", *options)
        checks = json.loads(done.stdout)["hosts"][str(node.root)]["checks"]
        failed = [check["id"] for check in checks if check["status"] == "fail"]
        assert done.returncode == bool(failed)
        return failed

    return run


def test_the_same_inputs_give_the_same_bytes_whatever_the_builder(node, bake, tmp_path):
    unmounted = tmp_path / "unmounted"
    skip = shutil.ignore_patterns("proc", "sys", "run")
    shutil.copytree(node.root, unmounted, symlinks=True, ignore=skip)
    mounted = {name: contents(node.path(name)) for name in ("proc", "sys", "run")}
    bake("--machine", CAPTURE)
    bake("--machine", CAPTURE, root=unmounted, umask=0o077)
    baked = contents(node.root)
    assert {name: contents(node.path(name)) for name in mounted} == mounted
    assert {k: v for k, v in baked.items() if k.split("/")[0] not in mounted} == contents(unmounted)
    assert (bake("--machine", CAPTURE)["state"], contents(node.root)) == ("unchanged", baked)
    assert "best-effort" in node.read(DROP_IN)
    assert not node.path(CHECKPOINT).exists()


def test_a_baked_node_needs_no_file_changed_and_rolls_back(node, bake, tmp_path):
    before = node.persistent_files()
    (tmp_path / "own.tgz").write_bytes(captures.pack(node.platform().snapshot))
    bake("--machine", tmp_path / "own.tgz")
    edited = node.read(GRUB_CONFIG)
    node.update_grub()
    assert node.read(GRUB_CONFIG).split() == edited.split()
    node.reboot()
    done, pending = node.apply()
    assert ([c for c in done if c.startswith("write /etc")], pending) == ([], [])
    node.rollback()
    assert node.persistent_files() == before


def test_an_image_for_any_hardware_names_no_cpu(node, bake, failed_checks):
    bake("--machine", CAPTURE)
    bake()
    assert "isolcpus" not in node.read(GRUB_CONFIG)
    assert not node.path(DROP_IN).exists()
    assert json.loads(node.read(paths.PLAN))["housekeeping"] == ""
    assert failed_checks() == []


def test_without_a_profile_an_image_keeps_its_own(node, bake, tmp_path):
    (profile := tmp_path / "own.toml").write_text("cpus.partition = false")
    bake("--machine", CAPTURE, "--profile", profile)
    assert bake("--machine", CAPTURE)["state"] == "unchanged"
    assert "isolcpus" not in node.read(GRUB_CONFIG)


def test_a_damaged_plan_is_baked_over_only_with_a_profile(node, bake, nodetune):
    bake("--profile=tiers-only")
    node.write(paths.PLAN, '{"version": 1, "prof')
    before = contents(node.root)
    done = nodetune("bake", "--root", node.root)
    assert (done.returncode, "--profile" in done.stderr) == (2, True)
    assert contents(node.root) == before
    assert bake("--profile=tiers-only")["state"] == "changed"


@pytest.mark.parametrize("link", ["/etc/sysctl.d", "/etc/default/kubelet", "/var/lib/nodetune"])
@pytest.mark.parametrize("climb", ["", "../" * 20])
def test_links_are_followed_inside_the_root(node, bake, tmp_path, link, climb):
    outside = tmp_path / "builder/target"
    outside.parent.mkdir()
    outside.write_text("the builder's") if "kubelet" in link else outside.mkdir()
    node.path(link).unlink(missing_ok=True)
    node.path(link).symlink_to(f"{climb}{outside}")
    before = contents(outside.parent)
    # Some machines keep temporary folders under /dev, which an image may not lead into.
    hidden = outside.parts[1] in ("dev", "run")
    bake("--machine", CAPTURE, expect=int(hidden))
    assert contents(outside.parent) == before
    assert node.path(str(outside)).exists() != hidden


def test_a_link_into_what_the_builder_mounted_is_refused_before_any_change(node, bake):
    node.path("/etc/sysctl.d").symlink_to("/run/systemd")
    before = contents(node.root)
    assert "no part of an image" in bake("--machine", CAPTURE, expect=1)["error"]
    assert contents(node.root) == before


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        ("/etc/kubernetes/kubelet.conf", "a client key", "has joined a cluster"),
        ("/usr/bin/kubelet", "\0v1.28.3\0", "kubelet 1.28 reads no drop-ins"),
        ("/usr/bin/python3", None, "has no /usr/bin/python3"),
    ],
)
def test_an_image_that_could_not_be_tuned_is_refused(node, bake, path, text, cause):
    node.write(path, text) if text else node.path(path).unlink()
    before = contents(node.root)
    assert cause in bake(expect=1)["error"]
    assert contents(node.root) == before


def test_this_machines_own_root_needs_consent(node):
    snapshot = mounted_image.snapshot(reads_for(), root=str(node.root))
    snapshot.facts["identity_of_root"] = mounted_image.identity_of_root("/")
    config = HostConfig(None, False, False)
    with pytest.raises(InputError, match="--allow-local"):
        baking.baking_steps(config, Platform(snapshot), baking.plan_image(config, None))


@pytest.mark.parametrize("command", ["bake", "verify"])
def test_a_folder_that_is_no_root_is_bad_input(nodetune, tmp_path, command):
    done = nodetune(command, "--root", tmp_path)
    assert (done.returncode, "has no etc" in done.stderr) == (2, True)


def test_an_image_without_this_profiles_plan_fails(bake, failed_checks):
    assert failed_checks() == ["image_holds_a_plan"]
    bake("--machine", CAPTURE)
    assert (failed_checks(), failed_checks("--profile=training")) == ([], ["image_holds_a_plan"])


def test_the_example_machine_can_be_baked_for(node, bake):
    bake("--machine", "example")
    assert len(node.platform().plan.housekeeping | node.platform().plan.isolated) == 192


def test_a_frozen_build_vm_fails_after_the_timeout(node, nodetune, tmp_path):
    (tmp_path / "fleet").mkdir()
    with StandInFleet(tmp_path / "fleet") as fleet:
        fleet.add_node("n", node)
        inventory = fleet.inventory(tmp_path / "hosts.py", {"vm": "n+frozen-banner"})
        done = nodetune("bake", inventory, "--timeout", 1, "--json", cwd=tmp_path, timeout=60)
    assert "no answer within 1 s" in json.loads(done.stdout)["hosts"]["vm"]["error"]


def test_a_write_that_finds_no_room_names_its_file(node, bake):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

    error = bake(expect=1, preexec_fn=limit_file_size)["error"]
    assert f"cannot write {paths.PROGRAM}: File too large" in error
    assert bake()["state"] == "changed"
