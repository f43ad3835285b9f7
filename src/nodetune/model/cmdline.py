"""Kernel command lines, as running and as GRUB would pass them."""

from __future__ import annotations

import re

OWNED_KEYS = ("isolcpus", "nohz_full", "rcu_nocbs", "irqaffinity")
# Tells our arguments from the same keys set by someone else. The kernel ignores dotted names.
MARKER = "nodetune.tuned"
_LINUX_LINE = re.compile(r"(?m)^\s*linux(?:efi|16)?\s+\S+(.*)$")


def arguments(line: str) -> list[str]:
    words = re.findall(r'(?:"[^"]*"|\S)+', line)
    return words[: words.index("--")] if "--" in words else words


def owned(words: list[str]) -> list[str]:
    return [word for word in words if word.partition("=")[0].replace("-", "_") in OWNED_KEYS]


def grub_entries(config: str) -> list[list[str]]:
    """The arguments of each of this system's own entries, except those for recovery."""
    sections = re.findall(r"(?s)### BEGIN \S*/10_linux\w* ###(.*?)### END", config)
    lines = _LINUX_LINE.findall("\n".join(sections))
    entries = [arguments(line) for line in lines]
    return [words for words in entries if not {"single", "recovery"} & set(words)]


def grub_carries(config: str, wanted: list[str]) -> bool:
    """With nothing wanted, whether the configuration is free of what we put there."""
    entries = grub_entries(config)
    if not wanted:
        return not any(MARKER in words for words in entries)
    return bool(entries) and all(owned(words) == wanted for words in entries)


def grub_first_entry(config: str) -> list[str]:
    """Whoever generated it: this is the one that GRUB boots unless it is told otherwise."""
    return next((arguments(line) for line in _LINUX_LINE.findall(config)), [])
