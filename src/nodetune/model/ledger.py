"""Records the original files and settings of a node, for rollback."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from nodetune.model import documents, paths
from nodetune.model.errors import InputError, LaterFormat
from nodetune.model.snapshot import text_digest


@dataclass
class Entry:
    knob: str
    kind: str  # "file", "setting" or "secret"
    original: str | None  # None: there was no such file, or it is a secret
    # In someone else's file: the keys that are ours, and a digest of the file as we left it.
    keys: list[str] = field(default_factory=list)
    written: str | None = None
    # Such a file can hold secrets, which an image must not keep a second copy of. So `original`
    # has only our keys, and these (start, end, text) splices of its lines bring back the rest.
    splices: list[tuple[int, int, str]] | None = None
    # IRQ numbers mean something else after a reboot, so their entries end with the boot.
    boot_id: str | None = None
    # The kernel's error, where it would not take the setting.
    refused: str | None = None


@dataclass
class Ledger:
    entries: dict[str, Entry] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)  # those that we created
    # For a shared file whose write has not been seen to finish: its earlier entries, oldest first.
    replaced: dict[str, list[Entry]] = field(default_factory=dict)

    @classmethod
    def read(cls, text_of: Callable[[str], str | None], boot_id: str) -> Ledger:
        """Read a node's ledger, or its copy where it is damaged. `text_of` reads a file there."""
        try:
            ledger = cls.load(text_of(paths.LEDGER), boot_id)
        except InputError as error:
            copy = text_of(paths.LEDGER_COPY)
            if copy is None or isinstance(error, LaterFormat):
                raise
            ledger = cls.load(copy, boot_id)
        for path in list(ledger.replaced):
            ledger.settle(path, text_of(path))
        return ledger

    @classmethod
    def load(cls, text: str | None, boot_id: str) -> Ledger:
        if text is None:
            return cls()
        try:
            stored = documents.load(text, paths.LEDGER)
            entries = {path: Entry(**entry) for path, entry in stored["entries"].items()}
            current = {path: e for path, e in entries.items() if e.boot_id in (None, boot_id)}
            replaced = {
                path: [Entry(**entry) for entry in earlier]
                for path, earlier in stored.get("replaced", {}).items()
                if path in current
            }
            return cls(current, list(stored["folders"]), replaced)
        except LaterFormat:
            raise
        except (InputError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{paths.LEDGER} is damaged, so what stood before tuning is unknown",
                hint="restore it from a backup, or reinstall the node",
            ) from None

    @property
    def readable_paths(self) -> list[str]:
        """The recorded paths whose contents a snapshot may hold."""
        return [path for path, entry in self.entries.items() if entry.kind != "secret"]

    def dump(self) -> str:
        # Not `asdict`, whose deep copy is slow: a run saves the ledger twice for each knob.
        body: dict[str, object] = {
            "entries": {path: vars(entry) for path, entry in self.entries.items()},
            "folders": self.folders,
        }
        if self.replaced:
            body["replaced"] = {path: [*map(vars, old)] for path, old in self.replaced.items()}
        return documents.dump(body)

    def record(self, path: str, entry: Entry) -> None:
        """Add the entry for a change that is about to be made. Call `settle` after it."""
        earlier = self.entries.get(path)
        if earlier and earlier.keys and earlier != entry:
            self.replaced.setdefault(path, []).append(earlier)
        self.entries[path] = entry

    def settle(self, path: str, text: str | None) -> None:
        """Keep only the entry that matches the file's present text. If none does, keep them all."""
        for entry in [self.entries[path], *reversed(self.replaced[path])]:
            if entry.written == text_digest(text):
                self.entries[path] = entry
                del self.replaced[path]
                return

    def forget(self, path: str) -> None:
        self.entries.pop(path, None)
        self.replaced.pop(path, None)
