"""`nodetune-node state`: looks for drift, and saves the result for the metrics."""

from __future__ import annotations

import os
import time
from dataclasses import asdict

from nodetune.model import documents, paths
from nodetune.model.changes import Reboot
from nodetune.node.apply import drift
from nodetune.node.apply.reads import reads_for
from nodetune.node.gpu.health import faults
from nodetune.node.knobs import first_boot
from nodetune.node.linux import files
from nodetune.node.metrics.state_file import NodeState
from nodetune.node.platform import Platform
from nodetune.node.snapshots import live


def save() -> None:
    state = state_of(Platform(live.snapshot(reads_for())))
    os.makedirs(os.path.dirname(paths.NODE_STATE), exist_ok=True)
    files.write(paths.NODE_STATE, documents.dump(asdict(state)).encode())


def state_of(node: Platform) -> NodeState:
    steps, _ = drift.steps(node)
    later = [change for step in steps for change in step.later]
    # A damaged file or a setting that was left out is drift too, as in `status`.
    unknown = sum(bool(step.error) for step in steps) + node.has_damaged_plan
    return NodeState(
        checked_s=time.time(),
        drift=sum(len(step.now) for step in steps) + unknown + len(node.start_notes()),
        pending=len(later),
        reboot=any(isinstance(change, Reboot) for change in later),
        gpus=len(node.machine.gpus),
        nvidia_gpus=len(faults.nvidia_addresses(node.machine, node.snapshot)),
        deferred=first_boot.is_deferred(node),
    )
