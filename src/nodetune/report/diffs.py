"""The lines that `--diff` shows. Other people's files can hold secrets, so there is no context."""

import difflib
import re
import sys

from nodetune.knobs import Step, boot_args, first_boot
from nodetune.model import cmdline, paths
from nodetune.model.changes import Write, flatten
from nodetune.platforms.platform import Platform

# The program is not text, and the backup holds other people's files.
_NOT_SHOWN = (paths.PROGRAM, paths.KUBELET_BACKUP)


def diffs_of(node: Platform, steps: list[Step]) -> dict[str, list[str]]:
    """Return the lines that the steps remove and add, by the file's path."""
    diffs = {}
    for step in steps:
        for change in flatten(step.now + step.later):
            if isinstance(change, Write) and change.path not in _NOT_SHOWN:
                lines = _changed_lines(node, change)
                if step.knob in (boot_args.KNOB, first_boot.KNOB):
                    lines = _only_our_arguments(lines)
                diffs[change.path] = [sys.intern(line) for line in lines]
    return diffs


def _changed_lines(node: Platform, write: Write) -> list[str]:
    before = node.snapshot.files.get(write.path, "").splitlines()
    lines = list(difflib.unified_diff(before, write.text.splitlines(), n=0))[2:]
    return [line for line in lines if line[0] in "+-"]


def _only_our_arguments(lines: list[str]) -> list[str]:
    """Cut down the lines of a boot file, which hold the node's other kernel arguments too."""
    kept = []
    for line in lines:
        words = re.sub(r"""["'\\]""", " ", line[1:]).split()
        if ours := cmdline.split_ours(" ".join(words))[0]:
            kept.append(f"{line[0]}... {ours}")
    return list(dict.fromkeys(kept))
