"""Builds `nodetune-node`, the zipapp, from nodetune's sources and pinned libraries.

The wheel's build hook imports this, so it may use only the standard library.
"""

import importlib.metadata
import io
import tomllib
import zipfile
from collections.abc import Mapping
from pathlib import PurePath

from nodetune.files.resources import PACKAGE, shipped
from nodetune.model.errors import NodetuneError

NODE_PYTHON = "/usr/bin/python3"
IN_WHEEL = "_data/nodetune-node"
_CHECKOUT = PACKAGE.parents[1]
# An editable install leaves the libraries here, and the sources are added to them at each run.
CHECKOUT_LIBRARIES = _CHECKOUT / "build/node-libraries.zip"
_NODE_PACKAGES = ("node", "planning", "model")
_NODE_MODULES = ("__init__", "files/__init__", "files/rendering", "files/resources")
_PINS_ENTRY = "libraries.txt"


def zipapp(libraries: Mapping[str, bytes]) -> bytes:
    ours = [PACKAGE / f"{name}.py" for name in _NODE_MODULES]
    ours += [path for name in _NODE_PACKAGES for path in (PACKAGE / name).rglob("*.py")]
    entries = {path.relative_to(PACKAGE.parent).as_posix(): path.read_bytes() for path in ours}
    for path in shipped("templates").glob("*.j2"):
        entries[f"nodetune/_data/templates/{path.name}"] = path.read_bytes()
    entries["__main__.py"] = b"from nodetune.node.main import main\n\nmain()\n"
    return archive({**libraries, **entries}, f"#!{NODE_PYTHON} -I\n".encode())


def archive(entries: Mapping[str, bytes], shebang: bytes = b"") -> bytes:
    """Zip the entries reproducibly: sorted, undated and uncompressed."""
    buffer = io.BytesIO(shebang)
    with zipfile.ZipFile(buffer, "a") as packed:
        for name, content in sorted(entries.items()):
            packed.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def library_source(name: str) -> bytes:
    """Return one file of the pinned libraries, from the wheel's zipapp or the checkout."""
    built = PACKAGE / IN_WHEEL
    return zipfile.Path(built, name).read_bytes() if built.is_file() else checkout_libraries()[name]


def checkout_libraries() -> dict[str, bytes]:
    """Return the pinned libraries from the editable install, or else from this environment."""
    if zipfile.is_zipfile(CHECKOUT_LIBRARIES):
        with zipfile.ZipFile(CHECKOUT_LIBRARIES) as packed:
            entries = {name: packed.read(name) for name in packed.namelist()}
        if entries.get(_PINS_ENTRY) == "\n".join(_pins()).encode():
            return entries
    return installed_libraries()


def installed_libraries() -> dict[str, bytes]:
    """Return the pinned libraries' sources and licences, by their paths in the zipapp."""
    pins = _pins()
    entries = {_PINS_ENTRY: "\n".join(pins).encode()}
    for name, version in (pin.split("==") for pin in pins):
        found = next(iter(importlib.metadata.distributions(name=name)), None)
        if not (found and found.version == version and found.files):
            raise NodetuneError(
                f"nodetune-node is built with {name} {version}, "
                f"and this environment has {found.version if found else 'none'}",
                hint=f"install {_CHECKOUT} again with pip, with build isolation",
            )
        for file in found.files:
            if file.name.upper().startswith(("LICENSE", "NOTICE")):
                entries[f"licenses/{name}/{file.name}"] = file.read_binary()
            elif _is_source(file):
                entries[file.as_posix()] = file.read_binary()
    return entries


def _is_source(file: PurePath) -> bool:
    # nvidia-ml-py installs an example.py, and PyYAML a stub for its C extension.
    return file.suffix == ".py" and not {"..", "tests", "example.py", "_yaml"} & set(file.parts)


def _pins() -> list[str]:
    project = tomllib.loads((_CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))
    return [line for line in project["build-system"]["requires"] if "==" in line]
