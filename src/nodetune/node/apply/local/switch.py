"""`nodetune-node off` and `on`: undo or redo the knobs that need no restart."""

from __future__ import annotations

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.apply.local.runner import run_steps
from nodetune.node.apply.local.this_node import read_this_node
from nodetune.node.apply.scheduling import Consent, schedule
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.linux import files


def switch_off() -> None:
    switch(off=True)


def switch_on() -> None:
    switch(off=False)


def switch(*, off: bool) -> None:
    node = read_this_node()
    if paths.PLAN not in node.snapshot.files:
        raise NodetuneError(
            "this node has no plan", hint="run `nodetune apply`, with the node's --profile, first"
        )
    # Switching off needs only the ledger.
    desired = DesiredState(node.readable_plan if off else node.plan, switched_off=off)
    if off:
        files.write(paths.SWITCHED_OFF, b"")
    else:
        files.remove(paths.SWITCHED_OFF)
    run_steps(schedule(node, desired, Consent.LOCAL, lambda knob: knob.switchable))
