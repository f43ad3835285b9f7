"""The last look for drift, which the sampler serves as metrics."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from nodetune.model import documents, paths
from nodetune.model.errors import InputError
from nodetune.node.linux import files
from nodetune.node.metrics.exposition import family

# By field: the metric's name, and its help.
_METRICS = {
    "checked_s": ("state_timestamp_seconds", "When the node last looked for drift."),
    "drift": ("drift_changes", "Changes that an apply would make at once."),
    "pending": ("pending_changes", "Changes that wait for a drain or a reboot."),
    "reboot": ("reboot_pending", "1 if the running kernel lacks the plan's arguments."),
    "deferred": ("arguments_deferred", "1 if it tuned itself, and its profile lets them wait."),
    "gpus": ("pci_gpus", "GPUs on the PCI bus."),
    "nvidia_gpus": ("pci_nvidia_gpus", "Those of them that NVML should see."),
}


@dataclass(frozen=True)
class NodeState:
    checked_s: float
    drift: int
    pending: int
    reboot: bool
    gpus: int
    nvidia_gpus: int
    deferred: bool = False


def metrics(root: str = "") -> str:
    """Render the saved state. Where there is none, there are no series."""
    try:
        stored = documents.load(files.read(root + paths.NODE_STATE), paths.NODE_STATE)
        state = NodeState(**{name: stored[name] for name in _METRICS if name in stored})
        values = {name: float(value) for name, value in asdict(state).items()}
    except (InputError, TypeError, ValueError):
        return ""
    return "".join(family(*_METRICS[name], [({}, value)]) for name, value in values.items())
