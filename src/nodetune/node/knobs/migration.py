"""Everything that knobs do differently on a node that an earlier release tuned.

An upgrade must not wait for a drain. So what an earlier release left is removed or replaced without
a restart or a daemon-reload, or stays until one is needed anyway.
"""

from __future__ import annotations

from nodetune.model import paths
from nodetune.model.changes import Change, Disturbs, Remove
from nodetune.node.knobs.claims import Claims
from nodetune.node.platform import Platform


def remove_retired_files(node: Platform) -> list[Change]:
    """Remove the files that no release writes any more. No running service reads them."""
    return [Remove(path) for path in paths.RETIRED_FILES if path in node.ledger.entries]


def leave_retired_files(claims: Claims) -> None:
    """Keep the knob that once wrote such a file from removing it, with a restart."""
    claims.leave(paths.RETIRED_FILES)


def sampler_unit_lacks_chroot(node: Platform) -> bool:
    """Return whether the GPU sampler has the unit of a release that gave it no capability.

    That unit stays, except where the GPU Operator brings the driver.
    """
    return "CapabilityBoundingSet=" in _installed(node, paths.GPU_UNIT).splitlines()


def recorder_unit_skips_reload(node: Platform) -> bool:
    """Return whether the recorder's unit lacks LimitMEMLOCK=, and a reload would have to wait.

    The recorder runs under that unit too. So the new one is only written, and takes effect at the
    next reload or boot.
    """
    installed = _installed(node, paths.RECORDER_UNIT)
    if not installed or "LimitMEMLOCK=" in installed:
        return False
    return bool(node.work.disturbed_by(Disturbs.SERVICE))


def _installed(node: Platform, unit: str) -> str:
    return node.snapshot.files.get(f"{paths.UNIT_FOLDER}/{unit}", "")
