"""Tells what a run of GRUB's generator does to the kernel arguments that are not nodetune's."""

from __future__ import annotations

import re

from nodetune.node.boot import grub_files
from nodetune.node.boot.grub_menu import UNKNOWN
from nodetune.node.linux import cmdline

_VARIABLES = ("GRUB_CMDLINE_LINUX", "GRUB_CMDLINE_LINUX_DEFAULT")
_ASSIGNMENT = re.compile(
    r"""(?:export\s+)?(?P<name>\w+)=(?P<value>(?:"[^"]*"|'[^']*'|`[^`]*`|[^\s"'`;&|])*)\s*(?:#.*)?"""
)
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'|([^"']+)""")
# The generator works these out from the disks, or from other settings.
_PROBED = re.compile(rf"ro|rw|(root|rootflags|boot|panic|vt\.handoff)=.*|.*{UNKNOWN}.*")


def changed_by_regenerating(before: list[str], after: list[str], wanted: list[str]) -> str | None:
    """Say how an entry's other arguments differ, if they do. `wanted` are ours, in `after`."""
    # Where we replace the keys that we own, or bring them back, they are meant to differ.
    with_owned = not cmdline.owned(wanted) and cmdline.MARKER not in before
    old, new = _others(before, with_owned), _others(after, with_owned)
    # A rollback returns the entry to the node's own settings, and stops only for a loss.
    if old == new or (not wanted and set(old) <= set(new)):
        return None
    return _advice([w for w in old if w not in new], [w for w in new if w not in old])


def foresee(entry: list[str], settings: str, script: str) -> str | None:
    """Say what regenerating would change in a generated entry, as far as the files tell.

    `settings` is the text of the generator's settings but ours, and `script` that of its 10_linux.
    """
    configured = _configured(settings)
    if configured is None:
        return None
    with_owned = cmdline.MARKER not in entry
    old, new = _others(entry, with_owned), _others(configured, with_owned)
    of_script = set(re.findall(r"""[^\s"']+""", script))
    dropped = [w for w in old if not (w in new or w in of_script or _PROBED.fullmatch(w))]
    added = [word for word in new if word not in old]
    return _advice(dropped, added) if dropped or added else None


def _configured(settings: str) -> list[str] | None:
    """Return the arguments that plain assignments give. None: only a shell could tell."""
    values = dict.fromkeys(_VARIABLES, "")
    for line in map(str.strip, settings.splitlines()):
        if not line or line.startswith("#"):
            continue
        assignment = _ASSIGNMENT.fullmatch(line)
        if assignment is None:
            return None
        if assignment["name"] in values:
            value = ""
            for double, single, bare in _QUOTED.findall(assignment["value"]):
                value += single or _expand(double or bare, values)
            if re.search(r"""[$`\\"']""", value):
                return None
            values[assignment["name"]] = value
    return " ".join(values.values()).split()


def _expand(text: str, values: dict[str, str]) -> str:
    return re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda m: values.get(m[1] or m[2], m[0]), text)


def _others(words: list[str], with_owned: bool) -> list[str]:
    others = cmdline.all_words(cmdline.split_ours(" ".join(words))[1])
    return [*others, *cmdline.owned(words)] if with_owned else others


def _advice(dropped: list[str], added: list[str]) -> str:
    effects = [
        f"{verb} {' '.join(map(_shown, words))}"
        for verb, words in (("drop", dropped), ("add", added))
        if words
    ]
    return (
        f"regenerating {grub_files.CONFIG} would "
        f"{' and '.join(effects) or 'reorder the arguments'} "
        f"in its default entry; make {grub_files.DEFAULTS} say what the entry should have, "
        "run `update-grub`, and then run again"
    )


def _shown(word: str) -> str:
    """Leave out the value, which may be a secret."""
    key, equals, _ = word.strip('"').partition("=")
    return f"{key}=..." if equals else word
