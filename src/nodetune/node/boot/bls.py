"""Reads Boot Loader Specification entries, which GRUB and systemd-boot read differently."""

from __future__ import annotations

import re

_RANK = {"~": 0, "": 1, "-": 2, "^": 3, ".": 4}
_LETTERS, _DIGITS = 5, 6


def as_grub_reads(text: str) -> dict[str, list[str]]:
    """Return each key's values. GRUB stops at a line with no value, even an empty one."""
    found: dict[str, list[str]] = {}
    for line in text.replace("\r", "").split("\n"):
        if line.lstrip().startswith("#"):
            continue
        if len(pair := line.split(None, 1)) < 2:
            break
        found.setdefault(pair[0], []).append(pair[1].rstrip())
    return found


def as_systemd_reads(text: str) -> dict[str, list[str]]:
    """Return each key's values, of an entry or of loader.conf."""
    found: dict[str, list[str]] = {}
    for line in re.split(r"[\r\n]", text):
        if len(pair := line.strip().split(None, 1)) == 2 and not pair[0].startswith("#"):
            found.setdefault(pair[0], []).append(re.sub(r'^"(.*)"$', r"\1", pair[1]))
    return found


def version_key(version: str) -> list[tuple[int, int, str]]:
    """Return a key that sorts versions from old to new."""
    return [
        (_DIGITS, int(part), "") if part.isdigit() else (_RANK.get(part, _LETTERS), 0, part)
        for part in [*re.findall(r"[0-9]{1,99}|[A-Za-z]+|[~^.-]", version), ""]
    ]
