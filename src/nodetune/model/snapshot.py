"""A node's relevant files at one moment."""

from __future__ import annotations

import fnmatch
import hashlib
import re
from dataclasses import dataclass, field

from nodetune.model.snapshot_facts import SnapshotFacts


def to_text(content: bytes) -> str:
    """Decode without loss, so that a file in another encoding is written back byte for byte."""
    return content.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def setting_in(text: str) -> str:
    """Return the value in a kernel file. Of `always [madvise] never`, that is `madvise`."""
    chosen = re.search(r"\[(\S+)\]", text)
    return chosen[1] if chosen else text.strip(" \t\r\n\0")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def text_digest(text: str | None) -> str | None:
    return None if text is None else digest(to_bytes(text))


@dataclass
class Snapshot:
    files: dict[str, str] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    # What no file says, such as a program's version.
    facts: SnapshotFacts = field(default_factory=lambda: SnapshotFacts())

    def digest_of(self, path: str) -> str | None:
        """Return the digest that stands for a secret; None where there is no such file."""
        return self.facts.get("digests", {}).get(path)

    def value(self, path: str) -> str:
        """Return the content of a one-value file; empty where there is no such file."""
        return self.files.get(path, "").strip(" \t\r\n\0")

    def matching(self, pattern: str) -> list[str]:
        return sorted(fnmatch.filter(self.files, pattern))

    def children(self, folder: str) -> list[str]:
        prefix = f"{folder}/"
        # `in` is several times faster, and rules out nearly every path.
        below = [p[len(prefix) :] for p in self.files if prefix in p and p.startswith(prefix)]
        return sorted({path.partition("/")[0] for path in below})
