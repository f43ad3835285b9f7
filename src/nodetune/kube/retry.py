"""How long to wait before a request is sent again: by our own choice, or as a server asks."""

import threading
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import tenacity

ATTEMPTS = 6
# From 0.5 s up to 8 s, give or take a quarter, so that a fleet's nodes do not all retry at once.
BACKOFF = tenacity.wait_combine(
    tenacity.wait_exponential(multiplier=0.375, exp_base=1.5, max=6),
    tenacity.wait_random_exponential(multiplier=0.25, exp_base=1.5, max=4),
)
_LONGEST_PAUSE_S = 600


class Pauses:
    """The pauses that a server has asked for, which hold for later requests too.

    A scope is any name for the requests that one pause applies to.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ends: dict[str, float] = {}

    def left_s(self, scope: str) -> float:
        return max(0, self._ends.get(scope, 0) - time.monotonic())

    def note(self, scope: str, status: int, headers: Mapping[str, str]) -> None:
        """Begin the pause that an answer asks for, if it asks for one."""
        if seconds := retry_after_s(status, headers):
            with self._lock:
                now = time.monotonic()
                ends = {name: end for name, end in self._ends.items() if end > now}
                ends[scope] = max(ends.get(scope, 0), now + seconds)
                self._ends = ends


def may_pass(status: int) -> bool:
    return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def retry_after_s(status: int, headers: Mapping[str, str]) -> float:
    """Return the pause that a refusal asks for, in seconds or by a date, or else 0."""
    asked = headers.get("Retry-After", "").strip()
    if not may_pass(status):
        return 0
    try:
        if asked.isdecimal():
            seconds = float(asked)
        else:
            seconds = parsedate_to_datetime(asked).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
    return min(max(seconds, 0), _LONGEST_PAUSE_S)
