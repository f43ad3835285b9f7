"""Runs a function on many hosts at once."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import gevent
from gevent.pool import Group, Pool

from nodetune.fleet import interrupt
from nodetune.fleet.interrupt import Interrupted
from nodetune.fleet.remote import Remote
from nodetune.model.errors import NodetuneError

Result = TypeVar("Result")
# Wide enough that frozen hosts leave room for the rest. A connection through a ProxyCommand and
# an SSH agent takes four descriptors, and 1,024 is the usual limit.
PARALLEL = 128
_PROGRESS_EVERY_S = 10
_NAMES_IN_PROGRESS = 5


def each(
    remotes: Iterable[Remote],
    work: Callable[[Remote], Result],
    parallel: int = PARALLEL,
    *,
    progress: Callable[[str], None] | None = None,
    keep_open: bool = False,
) -> dict[str, Result | NodetuneError]:
    """Run `work` on the hosts, up to `parallel` at a time, and close each connection afterwards.

    Any exception is that host's result, and stops no other host. After Ctrl-C or SIGTERM, the
    result of each unfinished host is `Interrupted`, and the connections are still closed.
    """
    queue = list(remotes)
    results: dict[str, Result | NodetuneError] = {}
    pool, closing = Pool(parallel), Group()

    def close(remote: Remote) -> None:
        try:
            remote.close()
        except Exception as error:
            results[remote.name] = _failing_too(results.get(remote.name), as_failure(error))

    def attempt(remote: Remote) -> None:
        try:
            results[remote.name] = work(remote)
        except gevent.GreenletExit:
            results[remote.name] = Interrupted("interrupted")
        except Exception as error:
            results[remote.name] = as_failure(error)
        finally:
            if not keep_open or isinstance(results.get(remote.name), NodetuneError):
                # Outside the pool, so that a signal cannot cut short the removal of a pod.
                closing.spawn(close, remote).join()

    def attempt_all() -> None:
        for remote in queue:
            pool.wait_available()
            # While the controller is busy, one more host would only use up the others' timeouts.
            gevent.idle()
            pool.spawn(attempt, remote)
        pool.join()

    if not interrupt.requested.is_set():
        attempts, loop = gevent.spawn(attempt_all), gevent.get_hub().loop
        with interrupt.calling(lambda: loop.run_callback_threadsafe(gevent.kill, attempts)):
            while not gevent.wait([attempts], _PROGRESS_EVERY_S):
                if progress:
                    left = [remote.name for remote in queue if remote.name not in results]
                    progress(_progress_line(left, queue))
            pool.kill()
            closing.join()
    not_started = Interrupted("not started, because the run was interrupted")
    return {remote.name: results.get(remote.name, not_started) for remote in queue}


def close_all(remotes: Iterable[Remote]) -> dict[str, NodetuneError]:
    """Close connections that were kept open, also after Ctrl-C. Return the hosts' failures."""
    failures = {}

    def close(remote: Remote) -> None:
        try:
            remote.close()
        except Exception as error:
            failures[remote.name] = as_failure(error)

    Pool(PARALLEL).map(close, remotes)
    return failures


def as_failure(error: Exception) -> NodetuneError:
    """Return any exception as an error for the report."""
    if not isinstance(error, NodetuneError):
        return NodetuneError(f"unexpected {type(error).__name__}: {error}")
    # A traceback would keep the host's snapshot and socket alive.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def _failing_too(result: object, error: NodetuneError) -> NodetuneError:
    """Return a host's result with a later error. An earlier one keeps its kind."""
    if not isinstance(result, NodetuneError):
        return error
    result.args = (f"{result}; {error}",)
    return result


def _progress_line(left: list[str], queue: list[Remote]) -> str:
    waiting = f"; waiting for {', '.join(left)}" if 0 < len(left) <= _NAMES_IN_PROGRESS else ""
    return f"{len(queue) - len(left)} of {len(queue)} hosts done{waiting}"
