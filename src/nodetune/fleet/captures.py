"""Saved machines: folders and tar archives. Archives are read in memory and never unpacked."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import json
import lzma
import posixpath
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nodetune.model import documents
from nodetune.model.errors import InputError
from nodetune.model.example import example_snapshot
from nodetune.model.snapshot import Snapshot, to_bytes
from nodetune.node.linux.hardware import collect_hardware
from nodetune.node.linux.tree import Folder, Tree

MAX_UNPACKED_BYTES = 256 << 20
MAX_DEPTH = 64
_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
# These unpack so slowly that an archive would take many seconds to reach the usual limit.
_MOST_PACKED_MIB: dict[object, int] = {bz2.open: 4, lzma.open: 16}
_MOST_BYTES_FROM_BZIP2 = 128 << 20
_MANIFEST = "/nodetune-capture.json"
_CPU_FOLDER = "/sys/devices/system/cpu"


def file_name(host: str) -> str:
    """Return a safe file name that no other host's name maps to."""
    return re.sub(r"[^\w@.-]|^\.", lambda match: f"%{ord(match[0]):02X}", host)


def machine_name(path: Path) -> str:
    """Return the name by which reports call the machine saved at this path."""
    if _is_example(path):
        return "generated-example"
    return re.sub(r"(?i)\.(tar(\.\w+)?|tgz|tbz2|txz)$", "", path.absolute().name)


def load_machine(path: Path) -> Snapshot:
    """Read a folder or a tar archive. `example`, where no file has that name, is generated."""
    if _is_example(path):
        return example_snapshot()
    return collect_hardware(open_machine(path))


def open_machine(path: Path) -> Tree:
    with _reading(path):
        tree = Folder(str(path)) if path.is_dir() else _Archive(path)
    if (text := tree.read(_MANIFEST)) is not None:
        documents.load(text, str(path))
    return tree


def manifest(path: Path) -> dict[str, Any]:
    """Return a capture's manifest, without parsing the rest. It is empty if that is not first."""
    with _reading(path):
        if path.is_dir():
            text = Folder(str(path)).read(_MANIFEST)
        else:
            content = _unpacked(path)
            with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as tar:
                first = tar.next()
                is_manifest = first and first.isreg() and _absolute(first.name) == _MANIFEST
                file = tar.extractfile(first) if first and is_manifest else None
                text = file.read(MAX_UNPACKED_BYTES) if file else None
            if text is not None:
                _require_end(content[-tarfile.BLOCKSIZE :])
    return {} if text is None else documents.load(text, str(path))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError):
        raise InputError(f"{path} is neither a folder nor a whole tar archive") from None


def pack(snapshot: Snapshot, traits: dict[str, Any] | None = None) -> bytes:
    stored = {"version": documents.VERSION, **({"traits": traits} if traits else {})}
    files = {_MANIFEST: json.dumps(stored), **snapshot.files}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path, text in sorted(files.items()):
            content = to_bytes(text)
            member = tarfile.TarInfo(path.lstrip("/"))
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), mtime=0)


def _is_example(path: Path) -> bool:
    return str(path) == "example" and not path.exists()


def _unpacked(path: Path) -> bytes:
    """Decompress an archive, up to the size limit. tarfile would load a name of any length."""
    with path.open("rb") as file:
        magic = file.read(6)
    _check_size(path, path.stat().st_size)
    opener = next((o for start, o in _OPENERS.items() if magic.startswith(start)), open)
    if (most := _MOST_PACKED_MIB.get(opener)) and path.stat().st_size > most << 20:
        raise InputError(
            f"{path} is over the limit of {most} MiB for its compression", hint="pack it with gzip"
        )
    content = io.BytesIO()
    with opener(path, "rb") as file:
        while block := file.read(1 << 20):
            content.write(block)
            _check_size(path, content.tell(), _MOST_BYTES_FROM_BZIP2 if opener is bz2.open else 0)
    return content.getvalue()


def _require_end(block: bytes) -> None:
    """Require the empty block that ends an archive. tarfile takes a cut or damage for the end."""
    if block != bytes(tarfile.BLOCKSIZE):
        raise EOFError


def _check_size(path: Path, size: int, lower_limit: int = 0) -> None:
    if size > (limit := lower_limit or MAX_UNPACKED_BYTES):
        raise InputError(f"{path} unpacks to over the limit of {limit >> 20} MiB")


class _Archive(Tree):
    def __init__(self, path: Path) -> None:
        self._files: dict[str, bytes] = {}
        self._links: dict[str, str] = {}
        self._folders: dict[str, set[str]] = {}
        content = _unpacked(path)
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as tar:
            size = 0
            for member in tar:
                size += member.size
                _check_size(path, size)
                if member.name.count("/") > MAX_DEPTH:
                    raise InputError(f"{path} has an entry below the limit of {MAX_DEPTH} folders")
                if ".." in member.name.split("/"):
                    raise InputError(f"{path} has an entry outside itself: {member.name!r}")
                self._add(tar, member)
            _require_end(content[tar.offset : tar.offset + tarfile.BLOCKSIZE])
        # People archive the folder as often as its contents.
        wrapped = (name for name in self._folders if name.endswith(_CPU_FOLDER))
        self._prefix = min(wrapped, key=len, default=_CPU_FOLDER)[: -len(_CPU_FOLDER)]

    def _add(self, tar: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        name = _absolute(member.name)
        if member.issym():
            self._links[name] = member.linkname
        elif member.islnk():
            self._files[name] = self._files.get(_absolute(member.linkname), b"")
        elif member.isfile():
            content = tar.extractfile(member)
            self._files[name] = content.read() if content else b""
        while name != "/":
            name, child = posixpath.split(name)
            self._folders.setdefault(name, set()).add(child)

    def resolve(self, path: str) -> str:
        return super().resolve(path) if self._links else _absolute(path)

    def _read(self, resolved: str) -> bytes | None:
        return self._files.get(self._prefix + resolved)

    def _names(self, resolved: str) -> list[str]:
        return list(self._folders.get(_absolute(self._prefix + resolved), ()))

    def _link(self, resolved: str) -> str | None:
        return self._links.get(self._prefix + resolved)


def _absolute(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))
