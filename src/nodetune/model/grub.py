"""Reads GRUB's generated configuration."""

from __future__ import annotations

import re

from nodetune.model import cmdline

LINUX_LINE = re.compile(r"(?m)^[ \t]*linux(?:efi|16)?[ \t]+(\S+)(.*)$")


def entries(config: str) -> list[list[str]]:
    """The arguments of each of this system's own entries, except those for recovery."""
    found = [cmdline.arguments(line) for _, line in LINUX_LINE.findall(_own_sections(config))]
    return [words for words in found if not {"single", "recovery"} & set(words)]


def carries(config: str, wanted: list[str]) -> bool:
    found = entries(config)
    return bool(found or not wanted) and all(cmdline.carries(words, wanted) for words in found)


def first_entry(config: str) -> list[str]:
    """Whoever generated it: this is the one that GRUB boots unless it is told otherwise."""
    return next((cmdline.arguments(line) for _, line in LINUX_LINE.findall(config)), [])


def commands_that_boot(config: str, release: str) -> str | None:
    """The body of the first entry for that kernel."""
    for body in re.findall(r"(?ms)^\s*menuentry [^\n]*\{\n(.*?)^\s*\}$", _own_sections(config)):
        if any(image.endswith(f"-{release}") for image, _ in LINUX_LINE.findall(body)):
            return str(body)
    return None


def _own_sections(config: str) -> str:
    return "\n".join(re.findall(r"(?s)### BEGIN \S*/10_linux\w* ###(.*?)### END", config))
