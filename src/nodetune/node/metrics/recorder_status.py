"""The recorder's status.json: its totals, which the agent serves, and whatever limits it."""

from __future__ import annotations

from dataclasses import dataclass, field

from nodetune.model import documents, paths
from nodetune.model.errors import InputError
from nodetune.node.linux import files


@dataclass
class RecorderStatus:
    lost_s: dict[str, dict[str, float]] = field(default_factory=dict)  # by pod and cause
    notes: list[str] = field(default_factory=list)
    save_error: str | None = None

    @classmethod
    def read(cls, root: str = "") -> RecorderStatus | None:
        """Return None unless the recorder runs: systemd removes the file when it stops."""
        try:
            stored = documents.load(files.read(root + paths.RECORDER_STATUS), "")
            return cls(stored["lost_s"], stored["notes"], stored["save_error"])
        except (InputError, KeyError):
            return None

    def dump(self) -> str:
        return documents.dump(vars(self))
