"""Lists the files that a plan installs, for `plan --out`."""

from __future__ import annotations

from nodetune.model import paths
from nodetune.model.changes import Write, flatten
from nodetune.model.plan import Plan
from nodetune.model.snapshot import Snapshot
from nodetune.node.apply.scheduling import schedule
from nodetune.node.knobs.boot.loader import KERNEL_CMDLINE
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.kubelet.flavour import KUBELET, Flavour
from nodetune.node.platform import Platform


def installed_files(node: Platform, plan: Plan) -> dict[str, str]:
    """Return the text of each file that is wholly ours. Shared files can hold secrets."""
    entries = node.ledger.entries.items()
    ours = {path for path, entry in entries if entry.kind == "file" and not entry.keys}
    files = {path: text for path, text in node.snapshot.files.items() if path not in ours}
    if node.kubelet is None:  # a saved machine is hardware only
        unit = f"[Service]\nExecStart=/usr/bin/kubelet --config-dir={Flavour.drop_ins}\n"
        files[f"{paths.UNIT_FOLDER}/{KUBELET}"] = unit
    bare = Platform(Snapshot(files, node.snapshot.links, node.snapshot.facts))
    steps = schedule(bare, DesiredState(plan))
    changes = flatten([change for step in steps for change in step.now + step.later])
    return {c.path: c.text for c in changes if isinstance(c, Write) and _is_wholly_ours(c)}


def _is_wholly_ours(write: Write) -> bool:
    if write.record is None or write.record.keys:
        return False
    # These copy the node's other kernel arguments.
    return write.record.knob != "trial_boot" and write.path != KERNEL_CMDLINE
