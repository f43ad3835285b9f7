"""Images that earlier releases baked, with those releases' own code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nodetune.fleet import captures
from nodetune.model import paths
from nodetune.node.boot.grub_files import CONFIG as GRUB_CONFIG

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module", params=["91e23f0", "fa8ce68"])
def release(request, tmp_path_factory):
    """Runs a command of that release."""
    folder = tmp_path_factory.mktemp("release")
    packed = subprocess.run(["git", "archive", request.param], cwd=CHECKOUT, capture_output=True)
    if packed.returncode:
        pytest.skip(f"this clone lacks the commit {request.param}")
    subprocess.run(["tar", "-x", "-C", folder], input=packed.stdout, check=True)
    (folder / "build").symlink_to(CHECKOUT / "build")  # the zipapp's libraries

    def run(*arguments):
        command = [sys.executable, "-m", "nodetune.cli", *map(str, arguments)]
        environment = {**os.environ, "PYTHONPATH": str(folder / "src")}
        subprocess.run(command, env=environment, cwd=folder, check=True)

    return run


@pytest.mark.parametrize("shape", ["known", "any"])
def test_it_takes_a_new_bake_keeps_its_profile_and_rolls_back(
    release, node, nodetune, tmp_path, shape
):
    def succeeds(*arguments):
        done = nodetune(*arguments, "--root", node.root, "--json")
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)["hosts"][str(node.root)]

    stock = node.persistent_files()
    (capture := tmp_path / "own.tgz").write_bytes(captures.pack(node.platform().snapshot))
    (profile := tmp_path / "own.toml").write_text('kernel.args = ["iommu=pt"]')
    machine = ["--machine", capture] if shape == "known" else []
    release("bake", "--root", node.root, "--profile", profile, *machine)
    entries = node.read(GRUB_CONFIG)
    assert "iommu=pt" in entries

    assert f"write {paths.PROGRAM}" in succeeds("bake", *machine)["changes"]
    assert node.read(GRUB_CONFIG) == entries
    assert succeeds("bake", *machine)["state"] == "unchanged"
    succeeds("verify", "--profile", profile)

    node.reboot()
    node.rollback()
    assert node.persistent_files() == stock
