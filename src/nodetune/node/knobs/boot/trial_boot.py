"""Tries new kernel arguments for one boot, and falls back to the running ones if that fails.

The boot loader counts the try down before it boots. A boot that proves useful removes the trial, as
`apply.trial` judges it; after any other, the boot loader picks an entry that has the old arguments.
"""

from __future__ import annotations

import contextlib
import fnmatch
import re
from dataclasses import asdict, dataclass, field

from nodetune.model import documents, paths
from nodetune.model.changes import Change, Remove, Run, Write
from nodetune.model.errors import InputError, NodetuneError
from nodetune.model.snapshot import text_digest
from nodetune.node.boot import grub_files
from nodetune.node.knobs.boot.loader import NoTrial
from nodetune.node.knobs.boot.loaders import boot_loader
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.syntax import Blocks
from nodetune.node.linux import cmdline, envfile, network
from nodetune.node.linux.network import Network
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform

_KNOB = "trial_boot"
TRIES_VARIABLE = "NODETUNE_TRIAL_BOOTS"
# The unit that ends a trial starts if this exists. A counter elsewhere needs a drop-in.
_USUAL_COUNTER = "/boot/grub*/nodetune.env"
_CONFIRM_DROP_IN = f"{paths.UNIT_FOLDER}/{paths.CONFIRM_UNIT}.d/nodetune-trial.conf"
BASELINE = "/var/lib/nodetune/trial.json"
# Says why the node chose to fall back, since the journal of that boot may be gone.
_CAUSE = "/var/lib/nodetune/trial-failed"
READS = Reads.union([network.READS, Reads(files=[grub_files.DEFAULTS, BASELINE, _CAUSE])])
FELL_BACK = "the node did not come up with the new kernel arguments, and is back on the old ones"
END = Run(
    "end the trial boot, if the node has proved useful", [paths.PROGRAM, "end-trial"], locks=True
)


@dataclass(frozen=True)
class Baseline:
    """What the node had under its old arguments, and must have again under the new ones."""

    network: Network = field(default_factory=Network)
    units: list[str] = field(default_factory=list)  # of the runtime and the kubelet, if they ran

    @classmethod
    def of(cls, node: Platform) -> Baseline:
        units = {node.runtime_unit, node.flavour.unit}
        return cls(Network.read(node.snapshot), sorted(filter(node.is_running, units)))

    @classmethod
    def stored(cls, node: Platform) -> Baseline:
        """Return an empty one for a trial that stored none, as those of release 0.1 did not."""
        with contextlib.suppress(InputError, KeyError, TypeError):
            stored = documents.load(node.snapshot.value(BASELINE), BASELINE)
            return cls(Network(**stored["network"]), list(stored["units"]))
        return cls()


def install(node: Platform, wanted: list[str]) -> list[Change]:
    """Return the changes that set up a trial. Raise NoTrial if the boot loader cannot do one."""
    tries = _tries(node)
    if not tries:
        raise NoTrial(f"{TRIES_VARIABLE} is 0")
    loader = boot_loader(node)
    trial = loader.trial(wanted, tries)
    claims = Claims(node, _KNOB, syntax=Blocks())
    if not fnmatch.fnmatch(trial.counter, _USUAL_COUNTER):
        claims.file(_CONFIRM_DROP_IN, f"[Unit]\nConditionPathExistsGlob=|{trial.counter}\n")
    claims.files(trial.files)
    for path, block in trial.blocks.items():
        claims.keys(path, {"nodetune": block})
    # It is taken anew with each try, but not under arguments that are themselves unproven.
    is_new_try = any(isinstance(change, Write) for change in claims.changes())
    baseline = node.snapshot.files.get(BASELINE)
    if baseline is None or (is_new_try and not loader.booted_on_trial):
        baseline = documents.dump(asdict(Baseline.of(node)))
    claims.file(BASELINE, baseline)
    return [*_remove_results(node), *claims.changes()]


def uninstall(node: Platform) -> list[Change]:
    return [*Claims(node, _KNOB, syntax=Blocks()).changes(), *_remove_results(node)]


def give_up(node: Platform, cause: str) -> list[Change]:
    """Return the changes after which the next boot is the fallback, whatever tries were left."""
    seen = text_digest(node.snapshot.files.get(_CAUSE))
    return [Write(_CAUSE, f"{cause}\n", seen, None), *boot_loader(node).use_up_tries()]


def is_open(node: Platform) -> bool:
    """Return whether this boot is a trial that has yet to end."""
    return boot_loader(node).has_tried() and not fell_back(node)


def is_switched_off(node: Platform) -> bool:
    return _tries(node) == 0


def fell_back(node: Platform) -> bool:
    return cmdline.FALLBACK_MARKER in node.kernel_args


def why_it_fell_back(node: Platform) -> str:
    cause = node.snapshot.value(_CAUSE)
    return f"{FELL_BACK}: {cause}" if cause else FELL_BACK


def _remove_results(node: Platform) -> list[Change]:
    """Remove what an earlier try left, which the ledger does not list."""
    found = [*boot_loader(node).counted_files(), *node.snapshot.matching(_CAUSE)]
    return [Remove(path) for path in found]


def _tries(node: Platform) -> int:
    tries = envfile.parse(node.snapshot.files.get(grub_files.DEFAULTS, "")).get(TRIES_VARIABLE, "1")
    if not re.fullmatch("[0-9]", tries):
        raise NodetuneError(
            f"{TRIES_VARIABLE} in {grub_files.DEFAULTS} should be from 1 to 9, or 0 for no trial"
        )
    return int(tries)
