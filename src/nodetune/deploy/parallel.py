"""Work on many hosts at once."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from gevent.pool import Pool

from nodetune.deploy.remote import Remote
from nodetune.errors import NodetuneError

Result = TypeVar("Result")
PARALLEL = 32


def each(
    remotes: Iterable[Remote], work: Callable[[Remote], Result], parallel: int = PARALLEL
) -> dict[str, Result | NodetuneError]:
    """Runs `work` on the hosts at once. One host's failure is its result, and stops no other."""

    def attempt(remote: Remote) -> tuple[str, Result | NodetuneError]:
        try:
            return remote.name, work(remote)
        except NodetuneError as error:
            return remote.name, error

    return dict(Pool(parallel).imap(attempt, remotes))
