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
LIBRARIES_IN_WHEEL = "_data/node-libraries.zip"
_CHECKOUT = PACKAGE.parents[1]
# An editable install leaves the libraries here instead.
CHECKOUT_LIBRARIES = _CHECKOUT / "build/node-libraries.zip"
_NODE_PACKAGES = ("node", "planning", "model")
_NODE_MODULES = ("__init__", "files/__init__", "files/rendering", "files/resources")
_PINS_ENTRY = "libraries.txt"


def zipapp() -> bytes:
    """Return `nodetune-node`. One release always gives the same bytes."""
    ours = [PACKAGE / f"{name}.py" for name in _NODE_MODULES]
    ours += [path for name in _NODE_PACKAGES for path in (PACKAGE / name).rglob("*.py")]
    entries = {path.relative_to(PACKAGE.parent).as_posix(): path.read_bytes() for path in ours}
    for path in shipped("templates").glob("*.j2"):
        entries[f"nodetune/_data/templates/{path.name}"] = path.read_bytes()
    entries["__main__.py"] = b"from nodetune.node.main import main\n\nmain()\n"
    with _libraries() as libraries:
        entries |= {name: libraries.read(name) for name in libraries.namelist()}
    # Uncompressed, since zlib's versions give different bytes.
    return _archive(entries, zipfile.ZIP_STORED, f"#!{NODE_PYTHON} -I\n".encode())


def library_source(name: str) -> bytes:
    """Return one file of the pinned libraries."""
    with _libraries() as libraries:
        return libraries.read(name)


def pack_libraries() -> bytes:
    """Return an archive of the pinned libraries, from this environment."""
    return _archive(_installed_libraries(), zipfile.ZIP_DEFLATED)


def _archive(entries: Mapping[str, bytes], compression: int, shebang: bytes = b"") -> bytes:
    """Zip the entries, sorted and undated."""
    buffer = io.BytesIO(shebang)
    with zipfile.ZipFile(buffer, "a") as packed:
        for name, content in sorted(entries.items()):
            packed.writestr(zipfile.ZipInfo(name), content, compression)
    return buffer.getvalue()


def _libraries() -> zipfile.ZipFile:
    """Open the pinned libraries of the wheel, of the editable install or of this environment."""
    if (PACKAGE / LIBRARIES_IN_WHEEL).is_file():
        return zipfile.ZipFile(PACKAGE / LIBRARIES_IN_WHEEL)
    if zipfile.is_zipfile(CHECKOUT_LIBRARIES):
        libraries = zipfile.ZipFile(CHECKOUT_LIBRARIES)
        if libraries.read(_PINS_ENTRY).decode() == "\n".join(_pins()):
            return libraries
        libraries.close()
    return zipfile.ZipFile(io.BytesIO(pack_libraries()))


def _installed_libraries() -> dict[str, bytes]:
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
