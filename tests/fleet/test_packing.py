"""One zipapp, whatever the controller has installed. tests/lab/test_install.py builds wheels."""

import os
import shutil
import subprocess
import sys
from zipfile import ZIP_STORED

import pytest

from nodetune.files.resources import PACKAGE
from nodetune.fleet import bundle, packing

CHECKOUT = PACKAGE.parents[1]


@pytest.fixture
def checkout(tmp_path):
    """A copy of the sources, beside another tomlkit than the pinned one."""
    for folder in ("src", "templates"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    shutil.copy(CHECKOUT / "pyproject.toml", tmp_path)
    for name, text in {
        "tomlkit/__init__.py": "",
        "tomlkit-0.13.0.dist-info/METADATA": "Name: tomlkit\nVersion: 0.13.0\n",
        "tomlkit-0.13.0.dist-info/RECORD": "tomlkit/__init__.py,,\n",
    }.items():
        (tmp_path / "src" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "src" / name).write_text(text)
    return tmp_path


def pack_in(checkout):
    script = "import sys, nodetune.fleet.bundle as b; sys.stdout.buffer.write(b.zipapp())"
    environment = {**os.environ, "PYTHONPATH": str(checkout / "src")}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)


def install_editable(checkout):
    (checkout / "build").mkdir()
    with packing._libraries() as packed:
        libraries = packing._archive({n: packed.read(n) for n in packed.namelist()}, ZIP_STORED)
    (checkout / "build/node-libraries.zip").write_bytes(libraries)


def test_another_library_version_on_the_controller_changes_no_byte(checkout):
    install_editable(checkout)
    assert pack_in(checkout).stdout == bundle.zipapp()


def test_a_checkout_packs_its_sources_as_they_are_now(checkout):
    install_editable(checkout)
    (checkout / "src/nodetune/node/added.py").write_text("ADDED_SINCE_THE_INSTALL = 1\n")
    assert b"ADDED_SINCE_THE_INSTALL" in pack_in(checkout).stdout


def test_libraries_that_are_not_as_pinned_are_never_packed(checkout):
    done = pack_in(checkout)
    assert not done.stdout
    assert b"nodetune-node is built with " in done.stderr


def test_libraries_left_before_a_pin_moved_are_never_packed(checkout):
    install_editable(checkout)
    project = checkout / "pyproject.toml"
    project.write_text(project.read_text().replace('"jeepney==', '"jeepney==9'))
    assert b"is built with jeepney 9" in pack_in(checkout).stderr
