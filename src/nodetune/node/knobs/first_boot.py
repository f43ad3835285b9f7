"""Handles the kernel arguments of a node that tunes itself: at its first boot, or by the tuner."""

from __future__ import annotations

from nodetune.files.rendering import render
from nodetune.model import paths
from nodetune.model.changes import Change, Reboot, Remove, Write
from nodetune.model.errors import NodetuneError
from nodetune.model.plan import Plan
from nodetune.node.boot import grub_files
from nodetune.node.knobs import plan_file, units
from nodetune.node.knobs.boot import boot_args, trial_boot
from nodetune.node.knobs.boot.generated_grub import without_generator
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.linux import cmdline
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform

DEFERRED = (
    "the kernel arguments are deferred, since the node tuned itself; "
    "`nodetune apply --reboot` loads them"
)
DID_NOT_TAKE = (
    "the kernel arguments did not take at its first boot, and it will not reboot for them again; "
    "see `journalctl -u nodetune-first-boot`, and check that it boots from its own /boot"
)
_UNIT, _TARGET = paths.FIRST_BOOT_UNIT, "sysinit.target"
_MARKER = Write(paths.ARGUMENTS_DUE, "", None, None)


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, KNOB.name)
    wanted = bool(desired.plan and desired.plan.profile.first_boot == "reboot")
    if wanted:
        claims.file(f"{paths.UNIT_FOLDER}/{_UNIT}", render(_UNIT))
    found = [*claims.changes(), *units.enabled(node, _UNIT, wanted, _TARGET)]
    # An operator who runs this knob is setting the arguments themselves, so the mark goes.
    defers = desired.defers_arguments and _may_defer(node, desired)
    if defers != _is_marked(node):
        found.append(_MARKER if defers else Remove(_MARKER.path))
    return found


def is_deferred(node: Platform) -> bool:
    """Return whether the node runs with none of its kernel arguments, as its profile allows."""
    return _is_marked(node) and _may_defer(node, DesiredState(node.readable_plan))


def _may_defer(node: Platform, desired: DesiredState) -> bool:
    allowed = bool(desired.plan and desired.plan.profile.first_boot == "defer")
    # Another plan's arguments are worse than none, and a failed trial boot is a fault.
    is_faulty = bool(cmdline.owned(node.kernel_args)) or trial_boot.fell_back(node)
    return allowed and not is_faulty and not _loaded(node, desired)


def before_reboot(node: Platform, desired: DesiredState) -> list[Change]:
    """Return the changes to make before the first boot's reboot; none if no reboot is due."""
    # The new plan and the marker each prevent a second reboot.
    if not _newly_due(node, desired) or node.switched_off or trial_boot.fell_back(node):
        return []
    if problems := boot_args.fallback_problems(node, desired):
        raise NodetuneError(
            f"not rebooting: {problems[0]}",
            hint=f"in an image, set {trial_boot.TRIES_VARIABLE}=0 in {grub_files.DEFAULTS}",
        )
    entries = [c for c in boot_args.changes(node, desired) if not isinstance(c, Reboot)]
    # The generator is slow, and wants devices that are not there yet.
    edits = [without_generator(node, change) for change in entries]
    return [*edits, *plan_file.changes(node, desired), _MARKER]


def update_marker(node: Platform, desired: DesiredState) -> list[Change]:
    """Return the change that marks, or unmarks, a node that boots without its arguments."""
    if _is_marked(node) and _loaded(node, desired):
        return [Remove(_MARKER.path)]
    return [_MARKER] if _newly_due(node, desired) else []


def why_arguments_missing(node: Platform, desired: DesiredState) -> str | None:
    """Return why a node that planned for itself runs without its arguments, if it does."""
    if desired.plan is None or not _is_marked(node) or _loaded(node, desired):
        return None
    return explain_missing_arguments(desired.plan)


def explain_missing_arguments(plan: Plan) -> str:
    return DEFERRED if plan.profile.first_boot == "defer" else DID_NOT_TAKE


def _newly_due(node: Platform, desired: DesiredState) -> bool:
    replanned = node.plan and desired.plan and node.plan.fingerprint != desired.plan.fingerprint
    return bool(replanned) and not _is_marked(node) and not _loaded(node, desired)


def _is_marked(node: Platform) -> bool:
    return _MARKER.path in node.snapshot.files


def _loaded(node: Platform, desired: DesiredState) -> bool:
    return cmdline.carries(node.kernel_args, boot_args.wanted_words(desired))


_READS = Reads(files=[paths.ARGUMENTS_DUE])
KNOB = Knob("first_boot", "First boot", changes, reads=_READS)
