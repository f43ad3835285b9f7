"""Turns Ctrl-C and SIGTERM into a request to stop, so that a command can still print its report."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from nodetune.model.errors import NodetuneError

requested = threading.Event()


class Interrupted(NodetuneError):
    """The result of a host whose work was stopped, or never started."""

    exit_status = 130


@contextlib.contextmanager
def calling(stop: Callable[[], object]) -> Iterator[None]:
    """Call `stop` on the first signal. A second one raises KeyboardInterrupt."""

    def handle(*_: object) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()
        stop()

    previous = {
        number: signal.signal(number, handle)
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
