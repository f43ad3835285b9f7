"""Reads known_hosts files.

paramiko's reader stops at a line such as `@cert-authority`, and takes quadratic time.
"""

import base64
import contextlib
import hmac
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from paramiko import PKey, SSHException
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from nodetune.files.text_files import read_text
from nodetune.model.errors import InputError

LIMIT_MIB = 64


class KnownHosts:
    """Answers the one question that paramiko's client asks of its `HostKeys`."""

    def __init__(self, filenames: Iterable[str]) -> None:
        # A key is its type and its base64, and is parsed only once its host is asked for.
        self._named: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._hashed: list[tuple[bytes, bytes, tuple[str, str]]] = []  # with a salt and a digest
        self._revoked: set[str] = set()
        for filename in filenames:
            for line in _text_of(filename).splitlines():
                self._read(line.split())

    def _read(self, words: list[str]) -> None:
        match words:
            case ["@revoked", _, _, key, *_]:
                self._revoked.add(key)
            case [names, kind, key, *_] if names.startswith("|1|"):
                with contextlib.suppress(ValueError):
                    salt, digest = map(base64.b64decode, names.split("|")[2:])
                    self._hashed.append((salt, digest, (kind, key)))
            case [names, kind, key, *_] if not names.startswith(("#", "@")):
                for name in names.lower().split(","):
                    self._named[name].append((kind, key))

    def get(self, host: str) -> "_Keys | None":
        """Return the host's first key of each type."""
        written = list(self._named.get(host.lower(), []))
        # ssh hashes a name in lower case, and paramiko as it is given.
        for name in {host.lower().encode(), host.encode()}:
            for salt, digest, key in self._hashed:
                if hmac.digest(salt, name, "sha1") == digest:
                    written.append(key)
        keys = _Keys()
        for kind, text in written:
            if text not in self._revoked and (parsed := _parsed(kind, text)):
                keys.setdefault(parsed.get_name(), parsed)
        return keys or None


class _Keys(dict[str, PKey]):
    def keys(self) -> list[str]:  # type: ignore[override]
        """paramiko takes the first by its index."""
        return list(self)


def add(filename: str, host: str, key: PKey) -> None:
    """Add a key on a line of its own, also after a line that was left unfinished."""
    with open(filename, "a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        start = "" if file.read(1) in (b"", b"\n") else "\n"
        file.write(f"{start}{host} {key.get_name()} {key.get_base64()}\n".encode())


def _text_of(filename: str) -> str:
    if not (os.path.isfile(filename) and os.access(filename, os.R_OK)):
        return ""
    try:
        return read_text(Path(filename), LIMIT_MIB, "known_hosts file")
    except InputError as error:  # pyinfra reports this kind as the host's failure
        raise SSHException(str(error)) from None


def _parsed(kind: str, text: str) -> PKey | None:
    with contextlib.suppress(InvalidHostKey, SSHException, ValueError):
        entry = HostKeyEntry.from_line(f"host {kind} {text}")
        # paramiko fills a key that was cut short with zeros.
        if entry and entry.key.get_base64() == text:
            return entry.key
    return None
