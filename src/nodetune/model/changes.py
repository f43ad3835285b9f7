"""Every kind of change that nodetune makes to a node."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Union

from nodetune.model import paths
from nodetune.model.ledger import Entry

# The stamp of a unit that we stopped and have yet to start.
STOPPED = "stopped"
# The name under which systemd itself is stamped, when a unit file that it has loaded changes.
MANAGER = "daemon-reload"


class Disturbs(str, Enum):
    """What a change does to a node's work. `Work.disturbed_by` says which work is in its way."""

    NOTHING = ""
    SERVICE = "service"  # reloads systemd or restarts the runtime: containers can lose their GPUs
    CPUS = "cpus"  # moves work, or the services that it depends on, to other CPUs
    NODE = "node"  # reboots


@dataclass
class Write:
    path: str
    text: str
    seen: str | None  # digest of the file that the change was worked out from
    record: Entry | None  # saved before the change; None drops the path's entry after it
    mode: int = 0o644  # for a new file; one that exists keeps its own
    read_by: list[str] = field(default_factory=list)  # units that must restart to notice
    check: list[str] = field(default_factory=list)  # must accept the new file, which is `{}`
    needs_no_pods: bool = False  # it was worked out for a node on which no pod runs
    disturbs: Disturbs = Disturbs.NOTHING

    def __str__(self) -> str:
        return f"write {self.path}"


@dataclass
class WriteSecret:
    """A file that only root reads. It is no `Write`, so that no diff, preview or image has it."""

    path: str
    text: str = field(repr=False)
    seen: str | None
    record: Entry
    disturbs: Disturbs = Disturbs.NOTHING

    def __str__(self) -> str:
        return f"write the secret {self.path}"


@dataclass
class Remove:
    path: str
    read_by: list[str] = field(default_factory=list)
    keep_as: str | None = None
    needs_no_pods: bool = False
    disturbs: Disturbs = Disturbs.NOTHING

    def __str__(self) -> str:
        return f"move {self.path} aside" if self.keep_as else f"remove {self.path}"


@dataclass
class Set:
    """A value in the running kernel: written to `path`, or else made so by `command`."""

    path: str
    value: str
    was: str
    record: Entry | None
    command: list[str] = field(default_factory=list)
    may_refuse: bool = False
    disturbs: Disturbs = Disturbs.NOTHING

    def __str__(self) -> str:
        return f"set {self.path} to {self.value or 'its default'} (was {self.was or 'unset'})"


@dataclass
class Forget:
    """Drops a ledger entry whose path already is as it was."""

    path: str

    def __str__(self) -> str:
        return f"release {self.path}"


@dataclass
class Require:
    """Ends the run where a file that an earlier change should have brought is absent."""

    path: str
    problem: str

    def __str__(self) -> str:
        return f"look for {self.path}"


@dataclass
class Enable:
    unit: str
    enabled: bool
    wanted_by: str = paths.BOOT_TARGET

    def __str__(self) -> str:
        return f"{'enable' if self.enabled else 'disable'} {self.unit}"


@dataclass
class Restart:
    unit: str
    disturbs: Disturbs = Disturbs.NOTHING
    while_stopped: list[Change] = field(default_factory=list)

    def __str__(self) -> str:
        meanwhile = ", ".join(map(str, self.while_stopped))
        return f"restart {self.unit}" + (f" (and {meanwhile})" if meanwhile else "")


@dataclass
class Run:
    summary: str
    command: list[str]
    disturbs: Disturbs = Disturbs.NOTHING
    refreshes: str | None = None  # the stale stamp that this clears
    locks: bool = False  # it takes the executor's lock itself, so it runs after the other changes

    def __str__(self) -> str:
        return self.summary


@dataclass
class RebuildGrub:
    kernel_args: list[str]
    titles: list[str] = field(default_factory=list)  # of hand-written entries that must have them

    def __str__(self) -> str:
        return "regenerate GRUB's configuration"


@dataclass
class Reboot:
    reason: str

    def __str__(self) -> str:
        return f"reboot {self.reason}"


Change = Union[
    Write, WriteSecret, Remove, Set, Forget, Require, Enable, Restart, Run, RebuildGrub, Reboot
]


def flatten(changes: list[Change]) -> list[Change]:
    flat: list[Change] = []
    for change in changes:
        flat += [*change.while_stopped, change] if isinstance(change, Restart) else [change]
    return flat


def disturbance(change: Change) -> Disturbs:
    if isinstance(change, (Forget, Require, Enable, RebuildGrub)):
        return Disturbs.NOTHING
    return Disturbs.NODE if isinstance(change, Reboot) else change.disturbs


def disturbing(change: Change, disturbs: Disturbs) -> Change:
    """Return the change with another `disturbs`, if it is of a kind that has one."""
    if isinstance(change, (Forget, Require, Enable, RebuildGrub, Reboot)):
        return change
    return replace(change, disturbs=disturbs)
