"""Keeps the names of the units in which a container was seen, for the knob of host services.

That knob waits for the container to end, and would then no longer see where it ran.
"""

from __future__ import annotations

from nodetune.model import documents
from nodetune.model.changes import Change
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.platform import Platform
from nodetune.node.pods import container_units


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, "container_units")
    if desired.partition and (seen := container_units.seen(node.snapshot)):
        claims.file(container_units.SEEN, documents.dump({"units": sorted(seen)}))
    return claims.changes()
