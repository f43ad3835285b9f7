"""The pauses between tries of anything that goes through the API server."""

import random
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import httpx2

Items = TypeVar("Items")
ATTEMPTS = 6
FIRST_PAUSE_S, _LONGEST_PAUSE_S, _GROWTH = 0.5, 8, 1.5


def pause_s(failures: int) -> float:
    """Return the pause after a failure that had this many before it.

    It varies by a quarter, so that the nodes of a fleet do not all try again at one moment.
    """
    usual_s = min(FIRST_PAUSE_S * _GROWTH ** min(failures, 20), _LONGEST_PAUSE_S)
    return usual_s * random.uniform(0.75, 1.25)


class Backoff:
    """The pauses of one series of tries, which ends after `patience_s`."""

    def __init__(self, patience_s: float) -> None:
        self._deadline = time.monotonic() + patience_s
        self._failures = 0

    def pause(self) -> bool:
        """Wait before another try. Return False, at once, where the time is up."""
        if time.monotonic() >= self._deadline:
            return False
        time.sleep(pause_s(self._failures))
        self._failures += 1
        return True


def whole_list(read_pages: Callable[[], Items]) -> Items:
    """Read a list from its first page again where it expires before its last."""
    for failures in range(ATTEMPTS - 1):
        try:
            return read_pages()
        except httpx2.HTTPStatusError as error:
            if error.response.status_code != HTTPStatus.GONE:
                raise
        time.sleep(pause_s(failures))
    return read_pages()
