"""Reads the text files that users write: profiles, traces and Kubernetes objects."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from nodetune.model.errors import InputError, failing_as

_START_BYTES = 1 << 20


def read_text(path: Path, limit_mib: int = 256, kind: str = "file") -> str:
    """Return a file's text, with Unix line endings."""
    with failing_as(f"cannot read the {kind} {path}"), path.open("rb") as file:
        size, content = path.stat().st_size, b""
        if size <= limit_mib << 20:
            # A pipe has no size until it is read, and one read would reserve the whole limit.
            blocks = iter(lambda: file.read(1 << 20), b"")
            content = b"".join(itertools.islice(blocks, limit_mib + 1))
    if max(size, len(content)) > limit_mib << 20:
        raise InputError(f"{path} is over the limit of {limit_mib} MiB for a {kind}")
    text = content.decode(_encoding_of(path, content), "replace")
    if "\0" in text:
        raise _not_text(path)
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file of any size, with Unix line endings. Its start decides its encoding."""
    try:
        with io.BufferedReader(io.FileIO(path), _START_BYTES) as file:
            # A crash may leave zeros in a log, which are no sign of its encoding.
            start = re.sub(rb"\0{4,}", b"", file.peek())
            encoding = _encoding_of(path, start)
            if "\0" in start[:64].decode(encoding, "replace"):
                raise _not_text(path)
            yield io.TextIOWrapper(file, encoding, errors="replace")
    except OSError as error:
        raise InputError(f"cannot read the file {path}: {error.strerror}") from None


def _encoding_of(path: Path, content: bytes) -> str:
    if content.isascii():  # as most files are, and chardet takes 26 MB and 0.1 s to load
        return "utf-8"
    import chardet

    found = chardet.detect(
        content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(content)
    )
    if not found["encoding"]:
        raise _not_text(path)
    return found["encoding"]


def _not_text(path: Path) -> InputError:
    return InputError(f"{path} is not a text file", hint="save it as text, in UTF-8")
