"""Gives a chroot node's Python the lab's bytecode cache, since compiling is half of each call."""

import contextlib
import os
from pathlib import Path

from nodetune.files.resources import PACKAGE
from nodetune.lab.guest.lab_bytecode import FOLDER

_VERSIONED_NAME = Path("/usr/bin/python3").resolve().name


@contextlib.contextmanager
def shared(node, kept):
    """Starts the node with the bytecode in the folder `kept`, and adds to that what it compiles."""
    # Its /usr is read-only, and `python3 -I` finds a .pth file only there or in a venv.
    node.write("/venv/pyvenv.cfg", "home = /host/usr/bin\n")
    node.path("/venv/bin").mkdir()
    node.path("/venv/bin/python3").symlink_to("/host/usr/bin/python3")
    node.write("/usr/bin/python3", '#!/bin/sh\nexec /venv/bin/python3 "$@"\n', 0o755)
    packages = f"/venv/lib/{_VERSIONED_NAME}/site-packages"
    node.write(f"{packages}/lab_bytecode.py", (PACKAGE / "lab/guest/lab_bytecode.py").read_text())
    node.write(
        f"{packages}/lab_bytecode.pth",
        "import builtins, lab_bytecode; builtins.compile = lab_bytecode.compile_once\n",
    )
    kept.mkdir(exist_ok=True)
    node.path(FOLDER).mkdir(parents=True)
    _link_new(kept, node.path(FOLDER))
    yield
    _link_new(node.path(FOLDER), kept)


def _link_new(source, target):
    for name in {*os.listdir(source)} - {*os.listdir(target)}:
        os.link(source / name, target / name)
