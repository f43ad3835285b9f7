"""What the controller and a fork of the suite say to each other.

The controller sends a `SuiteJob`. The fork then sends a `CheckResult` for each check, and any
number of `CheckCall`s, each of which gets a `CallReply`. It ends with `SuiteFinished` or
`SuiteCrashed`. Both ends are our own processes on one machine, so the messages are pickled.
"""

import pickle
from collections.abc import Collection
from dataclasses import dataclass
from io import BufferedIOBase
from typing import Any

from nodetune.checking.results import Measurements
from nodetune.model.profile import Profile


@dataclass(frozen=True)
class SuiteJob:
    host: str | None  # None: run no check
    profile: Profile | None = None
    timeout_s: float = 0  # for each check
    pending: Collection[str] = ()  # the knobs whose changes are known to wait


@dataclass(frozen=True)
class CallReply:
    result: Any = None
    error: str | None = None
    unreachable: bool = False


@dataclass(frozen=True)
class SuiteFinished:
    measurements: Measurements


@dataclass(frozen=True)
class SuiteCrashed:
    traceback: str


def send(channel: BufferedIOBase, message: object) -> None:
    pickle.dump(message, channel)
    channel.flush()


def receive(channel: BufferedIOBase) -> Any:
    """Return the next message, or None if the other end has gone."""
    try:
        return pickle.load(channel)
    except (EOFError, pickle.UnpicklingError):
        return None
