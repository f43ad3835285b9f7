"""Keeps an object in a child process, so that a driver that hangs or crashes there costs little."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, Generic, TypeVar

from nodetune.model.errors import NodetuneError
from nodetune.node.gpu.selftest.results import FAIL, UNKNOWN, NotPassed
from nodetune.node.linux import children

Held = TypeVar("Held")
Result = TypeVar("Result")
_FREEING_TAKES_S = 5
_AFTER_A_HANG = "look for Xid errors in `dmesg`, and reboot the node"


class Child(Generic[Held]):
    def __init__(self, held: Held, patience_s: float) -> None:
        """Fork, with a copy of `held`. A step that takes over `patience_s` ends the child."""
        self._patience_s = patience_s
        self._pipe, theirs = Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                children.die_with_parent()
                children.close_all_but(theirs.fileno())
                _serve(held, theirs)
            finally:
                os._exit(0)
        theirs.close()

    @property
    def pid(self) -> int:
        return self._pid

    @property
    def is_closed(self) -> bool:
        return self._pipe.closed

    def ask(self, step: Callable[[Held], Result]) -> Result:
        """Return what a function gives for the child's object. It may raise NotPassed."""
        return self.begin(step)()

    def begin(self, step: Callable[[Held], Result]) -> Callable[[], Result]:
        """Start a step, and return a function that waits for its result."""
        deadline = time.monotonic() + self._patience_s
        with contextlib.suppress(OSError):  # it has died, which the answer shows
            self._pipe.send(step)
        return lambda: self._answer(deadline)

    def close(self) -> None:
        if not self.is_closed:
            self._pipe.close()
            children.kill(self._pid, _FREEING_TAKES_S)

    def _answer(self, deadline: float) -> Any:
        try:
            if self._pipe.poll(max(0.0, deadline - time.monotonic())):
                verdict, answer = self._pipe.recv()
                if verdict:
                    raise NotPassed(verdict, answer)
                return answer
            cause = f"it hangs: the driver has not answered for {self._patience_s:g} s"
        except (EOFError, OSError):
            cause = "the process that drove it has crashed"
        self.close()
        raise NotPassed(FAIL, cause, _AFTER_A_HANG)


def _serve(held: object, pipe: Connection) -> None:
    while True:
        step = pipe.recv()
        try:
            pipe.send((None, step(held)))
        except NotPassed as error:
            pipe.send((error.verdict, str(error)))
        except NodetuneError as error:
            pipe.send((FAIL, str(error)))
        except Exception as error:
            pipe.send((UNKNOWN, f"the test itself failed: {error!r}"))
