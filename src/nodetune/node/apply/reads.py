"""Everything that the knobs and the preflight need in a snapshot."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from nodetune.model.profile import Profile
from nodetune.node.apply.preflight import problems
from nodetune.node.apply.scheduling import TUNING_ORDER
from nodetune.node.linux.reads import Reads

_ALWAYS = Reads.union([problems.READS, *(knob.reads for knob in TUNING_ORDER)])


def reads_for(profile: Profile | None = None) -> Reads:
    """Return what to read for this profile. A snapshot adds the files of the node's own."""
    if profile is None:
        return _ALWAYS
    secrets = list(profile.metrics.secret_paths.values()) if profile.metrics.secrets else []
    return Reads.union([_ALWAYS, Reads(files=profile.kernel_files, secrets=secrets)])


def snapshot_arguments(profile: Profile | None = None) -> dict[str, Any]:
    """Return `reads_for` as keyword arguments for the snapshot functions on a node."""
    return {"reads": asdict(reads_for(profile))}
