"""Tries new kernel arguments for one boot, and falls back to the running ones if that fails.

The boot loader counts the try down before it boots. A boot that completes removes the trial; after
any other, the boot loader picks an entry that has the old arguments.
"""

from __future__ import annotations

import fnmatch
import re

from nodetune.claims import Claims
from nodetune.claims.syntax import Blocks
from nodetune.errors import NodetuneError
from nodetune.model import cmdline, envfile, grub, paths
from nodetune.model.changes import Change, Remove
from nodetune.model.reads import Reads
from nodetune.platforms.boot import boot_loader
from nodetune.platforms.platform import Platform

_KNOB = "trial_boot"
_TRIES_VARIABLE = "NODETUNE_TRIAL_BOOTS"
# The unit that ends a trial starts if this exists. A counter elsewhere needs a drop-in.
_USUAL_COUNTER = "/boot/grub*/nodetune.env"
_CONFIRM_DROP_IN = f"{paths.UNIT_FOLDER}/{paths.CONFIRM_UNIT}.d/nodetune-trial.conf"
READS = Reads(files=[grub.DEFAULTS])
FELL_BACK = "the node did not come up with the new kernel arguments, and is back on the old ones"


def install(node: Platform, wanted: list[str]) -> list[Change]:
    """Return the changes that set up a trial. Raise NoTrial if the boot loader cannot do one."""
    trial = boot_loader(node).trial(wanted, _tries(node))
    claims = Claims(node, _KNOB, syntax=Blocks())
    if not fnmatch.fnmatch(trial.counter, _USUAL_COUNTER):
        claims.file(_CONFIRM_DROP_IN, f"[Unit]\nConditionPathExistsGlob=|{trial.counter}\n")
    claims.files(trial.files)
    for path, block in trial.blocks.items():
        claims.keys(path, {"nodetune": block})
    return [*_remove_counted(node), *claims.changes()]


def uninstall(node: Platform) -> list[Change]:
    return [*Claims(node, _KNOB, syntax=Blocks()).changes(), *_remove_counted(node)]


def passed(node: Platform) -> bool:
    """Return whether this boot has used up a try, and is not the fallback."""
    return boot_loader(node).has_tried() and not fell_back(node)


def fell_back(node: Platform) -> bool:
    return cmdline.FALLBACK_MARKER in node.kernel_args


def _remove_counted(node: Platform) -> list[Change]:
    return [Remove(path) for path in boot_loader(node).counted_files()]


def _tries(node: Platform) -> int:
    tries = envfile.parse(node.snapshot.files.get(grub.DEFAULTS, "")).get(_TRIES_VARIABLE, "1")
    if not re.fullmatch("[1-9]", tries):
        raise NodetuneError(f"{_TRIES_VARIABLE} in {grub.DEFAULTS} should be from 1 to 9")
    return int(tries)
