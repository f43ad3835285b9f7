"""Compiles nodetune-node here, at native speed, for the cache in lab/guest/lab_bytecode.py.

The node fills that cache itself, but its sandboxed services can only read it.
"""

import functools
import hashlib
import shutil

from nodetune.files.resources import PACKAGE
from nodetune.fleet import bundle
from nodetune.lab import image, tools

FOLDER = "/var/cache/lab-bytecode"
VERSIONS = {"trixie": "3.13", "bookworm": "3.11"}
_COMPILE_ALL = """
import sys, zipfile
sys.path.insert(0, sys.argv[1])
import lab_bytecode
lab_bytecode.FOLDER = "bytecode"
with zipfile.ZipFile("nodetune-node") as program:
    for name in program.namelist():
        if name.endswith(".py"):
            lab_bytecode.compile_once(program.read(name), name, "exec")
"""


def python_of(release):
    """Return a Python for this machine that makes the same bytecode as the release's."""
    version = VERSIONS[release]

    def install(work):
        tools.install(work / "image/python", f"python {version}.*")

    return image.cached(f"python-{version}", install) / "python/bin/python3"


@functools.cache
def compiled(release):
    """Return a folder with the files for the node's cache."""

    def build(work):
        (work / "nodetune-node").write_bytes(bundle.zipapp())
        (work / "bytecode").mkdir()
        tools.run(python_of(release), "-IB", "-c", _COMPILE_ALL, PACKAGE / "lab/guest", cwd=work)
        (work / "bytecode").rename(work / "image/bytecode")

    return cached_for_this_code(f"bytecode-{release}", "", build) / "bytecode"


def cached_for_this_code(kind, settings, build):
    """Return the cache's folder of this kind for nodetune-node as it is now, and drop the rest."""
    digest = hashlib.sha256(settings.encode() + bundle.zipapp()).hexdigest()[:12]
    folder = image.cached(f"{kind}-{digest}", build)
    for other in folder.parent.glob(f"{kind}-{'?' * len(digest)}"):
        if other != folder:
            shutil.rmtree(other)
            other.with_name(f"{other.name}.lock").unlink(missing_ok=True)
    return folder
