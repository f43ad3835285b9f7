"""Parses kernel command lines, and tells our arguments from other people's."""

from __future__ import annotations

import re

from nodetune.model.snapshot import digest

OWNED_KEYS = ("isolcpus", "nohz_full", "rcu_nocbs", "irqaffinity")
# Tells our arguments from the same keys set by someone else. The kernel ignores dotted names.
MARKER = "nodetune.tuned"
# Closes a profile's extra arguments, which begin at the marker. Its digest shows when they change.
_SIGNATURE = "nodetune.extra="
# GRUB puts these in place of the variable on a trial boot, and nothing on any other.
TRIAL_VARIABLE = "$nodetune_trial"
TRIAL_WORDS = "panic=10 nodetune.trial"
# On the command line of a node that has fallen back to its old arguments.
FALLBACK_MARKER = "nodetune.fallback"

_WORD = r'(?:"[^"]*"|\S)+'
# For re and for the shell's `case` alike.
OWNED_SPELLINGS = [key.replace("_", "[_-]") for key in OWNED_KEYS]
OWNED_PATTERN = f"({'|'.join(OWNED_SPELLINGS)})(=[^ ]*)?"
_OURS = re.compile(
    rf"(?:^|\s+)(?:{OWNED_PATTERN}|{MARKER}(?: .* {_SIGNATURE}\w+)?|{TRIAL_WORDS}"
    rf"|{re.escape(TRIAL_VARIABLE)})(?=\s|$)"
)


def arguments(line: str) -> list[str]:
    """Return the words that the kernel takes for itself."""
    return all_words(split_init(line)[0])


def all_words(line: str) -> list[str]:
    return re.findall(_WORD, line)


def owned(words: list[str]) -> list[str]:
    return [word for word in words if re.fullmatch(OWNED_PATTERN, word.strip('"'))]


def marked(isolation: list[str], extra: list[str]) -> list[str]:
    """Return our arguments, with the markers that identify them as ours."""
    if not extra:
        return [*isolation, MARKER] if isolation else []
    signature = _SIGNATURE + digest(" ".join([*isolation, *extra]).encode())[:8]
    return [*isolation, MARKER, *extra, signature]


def carries(words: list[str], wanted: list[str]) -> bool:
    """Return whether the words include our `wanted` arguments; or none of ours, if it is empty."""
    if not wanted:
        return MARKER not in words
    return (
        set(wanted) - {MARKER} <= set(words)
        and owned(wanted) in ([], owned(words))
        and _signatures(words) == _signatures(wanted)
    )


def split_ours(line: str) -> tuple[str, str]:
    """Split a line in two: our arguments with any owned keys, whoever set them; and the rest."""
    line, for_init = split_init(line)
    ours = " ".join(match[0].strip() for match in _OURS.finditer(line))
    return ours, (_OURS.sub("", line) + for_init).lstrip()


def split_init(line: str) -> tuple[str, str]:
    """Split a line before its `--`, from which on the kernel passes the words to init."""
    found = (match for match in re.finditer(rf"\s*({_WORD})", line) if match[1] == "--")
    position = next((match.start() for match in found), len(line))
    return line[:position], line[position:]


def with_ours(line: str, ours: str) -> str:
    """Return the line with these arguments in place of ours and of any owned keys."""
    return appended(split_ours(line)[1], ours)


def appended(line: str, added: str) -> str:
    """Return the line with more arguments for the kernel."""
    for_kernel, for_init = split_init(line)
    return " ".join(filter(None, [for_kernel, added, for_init.lstrip()]))


def _signatures(words: list[str]) -> list[str]:
    return [word for word in words if word.startswith(_SIGNATURE)]
