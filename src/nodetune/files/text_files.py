"""Reads the text files that users write: profiles, traces and Kubernetes objects."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from charset_normalizer import CharsetMatch, from_bytes

from nodetune.model.errors import InputError, failing_as

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_START_BYTES = 1 << 20
_CREDENTIAL_MIB = 4


def read_text(path: Path, limit_mib: int = 256, kind: str = "file") -> str:
    """Return a file's text, with Unix line endings."""
    with failing_as(f"cannot read the {kind} {path}"):
        content = read_bytes(path, limit_mib, kind)
    return re.sub(r"\r\r*\n?", "\n", str(_decode(path, content))).rstrip("\x1a")


def read_bytes(path: Path, limit_mib: int, kind: str) -> bytes:
    """Return a file's content. Raises InputError past the limit, and OSError as `open` does."""
    with path.open("rb") as file:
        size, content = path.stat().st_size, b""
        if size <= limit_mib << 20:
            # A pipe has no size until it is read, and one read would reserve the whole limit.
            blocks = iter(lambda: file.read(1 << 20), b"")
            content = b"".join(itertools.islice(blocks, limit_mib + 1))
    if max(size, len(content)) > limit_mib << 20:
        raise InputError(f"{path} is over the limit of {limit_mib} MiB for a {kind}")
    return content


def read_credential(path: Path) -> bytes:
    """Return a token, a key or certificates, as `read_bytes` does."""
    return read_bytes(path, _CREDENTIAL_MIB, "token, key or certificate")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file of any size, with Unix line endings. Its start decides its encoding."""
    try:
        with io.BufferedReader(io.FileIO(path), _START_BYTES) as file:
            # The start may end within a character.
            start = file.peek().rstrip(bytes(range(128, 256)))
            if b"\0" not in start.lstrip(b"\0")[:64]:  # a log, in which a crash may leave zeros
                start = start.replace(b"\0", b"")
            match = _decode(path, start)
            encoding = "utf_8_sig" if match.encoding == "utf_8" else match.encoding
            yield io.TextIOWrapper(file, encoding, errors="replace")
    except OSError as error:
        raise InputError(f"cannot read the file {path}: {error.strerror}") from None


def _decode(path: Path, content: bytes) -> CharsetMatch:
    # With no sample to judge by, a byte order mark decides, or else the first encoding that is
    # valid. Judged by its looks, a short file with "°C" or "µs" in it is often misread.
    match = from_bytes(content, steps=1, chunk_size=0, cp_isolation=_ENCODINGS).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not a text file", hint="save it as text, in UTF-8")
    return match
