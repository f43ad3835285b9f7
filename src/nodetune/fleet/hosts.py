"""The hosts that a command works on. Importing this patches the process with gevent."""

# isort: off
from nodetune.fleet import pyinfra_inventory  # first, so that it patches before SSH loads

# isort: on
import os
import signal
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from nodetune.fleet import parallel
from nodetune.fleet.connectors import host_list
from nodetune.fleet.connectors.addressing import CONTEXT_VARIABLE
from nodetune.fleet.host_config import HostConfig
from nodetune.fleet.remote import TIMEOUT_S, Remote
from nodetune.model.errors import NodetuneError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Fleet:
    """The chosen hosts of an inventory, and where to say how the work on them goes.

    A module that is given one needs to import neither gevent nor pyinfra, so it can also hold
    what a command does without hosts.
    """

    remotes: list[Remote]
    progress: Callable[[str], None]

    @property
    def names(self) -> list[str]:
        return [remote.name for remote in self.remotes]

    @property
    def fits_one_pool(self) -> bool:
        """Whether all hosts can be connected at once."""
        return len(self.remotes) <= parallel.PARALLEL

    def only(self, names: Collection[str]) -> "Fleet":
        return replace(self, remotes=[remote for remote in self.remotes if remote.name in names])

    def configs(self, profile_file: Path | None) -> dict[str, HostConfig]:
        """Return each host's settings. Bad input is refused here, before any host is contacted."""
        return {remote.name: HostConfig.of(remote.host, profile_file) for remote in self.remotes}

    def each(
        self,
        work: Callable[[Remote], Result],
        *,
        at_once: int | None = None,
        quiet: bool = False,
        keep_open: bool = False,
    ) -> dict[str, Result | NodetuneError]:
        """Run `work` on every host, as `parallel.each` does. `quiet` leaves out the progress."""
        return parallel.each(
            self.remotes,
            work,
            at_once or parallel.PARALLEL,
            progress=None if quiet else self.progress,
            keep_open=keep_open,
        )

    def close(self) -> dict[str, NodetuneError]:
        """Close the connections that were kept open, and return the hosts' failures to."""
        return parallel.close_all(self.remotes)


def connect(
    inventory: str,
    limits: Sequence[str],
    progress: Callable[[str], None],
    timeout_s: float = TIMEOUT_S,
    kubeconfig: Path | None = None,
    context: str | None = None,
) -> Fleet:
    """Load an inventory. Each host is contacted when there is work for it."""
    # The cluster that is cordoned or drained must be the one whose nodes are reached.
    if kubeconfig:
        os.environ["KUBECONFIG"] = str(kubeconfig)
    if context:
        os.environ[CONTEXT_VARIABLE] = context
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    remotes = pyinfra_inventory.load(inventory, limits, timeout_s)
    if host_list.unmatched:  # a pool that is scaled to zero, or a misspelt label
        progress(f"Note: {host_list.describe_unmatched()}")
    return Fleet(remotes, progress)
