"""Publishes the node's state as labels, through node-feature-discovery."""

from __future__ import annotations

from nodetune.claims import Claims
from nodetune.knobs import boot_args
from nodetune.knobs.knob import DesiredState, Knob
from nodetune.model import cmdline, paths
from nodetune.model.changes import Change
from nodetune.model.reads import Reads
from nodetune.platforms.platform import Platform
from nodetune.rendering import render


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    claims = Claims(node, KNOB.name)
    if plan := desired.plan:
        on = not (desired.switched_off or node.is_image)
        tuned = on and cmdline.carries(node.kernel_args, boot_args.wanted_words(desired))
        isolated = tuned and plan.partitions
        labels = {
            "tuned": tuned,
            "tiers": on and plan.has_tiers,
            "isolated": isolated,
            "nohz-full": isolated and plan.nohz_full,
        }
        claims.file(paths.FEATURES, render("features", labels=labels))
    return claims.changes()


_READS = Reads(files=[paths.FEATURES])
KNOB = Knob("features", "Node labels", changes, reads=_READS, at_boot=True, switchable=True)
