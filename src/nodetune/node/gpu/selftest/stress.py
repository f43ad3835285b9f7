"""Keeps a GPU at work whose results are known: a computation, and patterns in its memory."""

from __future__ import annotations

import statistics
from array import array
from collections import deque
from collections.abc import Callable
from ctypes import c_float, c_uint32, c_uint64

from nodetune.node.gpu.selftest.pattern import WORD_MASK, Pattern, count_differences
from nodetune.node.gpu.selftest.results import FAIL, NotPassed
from nodetune.node.gpu.selftest.session import BLOCK_THREADS, WORD, Session

_MOST_BYTES = 4 << 30
# One launch takes some tens of milliseconds, well within a display's watchdog.
_STEPS, _MULTIPLY_ADDS_IN_A_STEP = 1 << 20, 3
_FACTOR, _OFFSET = 1664525, 1013904223
_ROUNDS_TIMED = 100


class Stress:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._threads = session.blocks * BLOCK_THREADS
        self._results = session.allocate(self._threads * WORD)
        self._memory = session.allocate(session.size_within(_MOST_BYTES, parts=2))
        self._due = results_due(self._threads, _STEPS)
        self._compute = session.kernel("compute", *compute_arguments(self._results.address, _STEPS))
        self._rounds = 0
        self._latest_s: deque[float] = deque(maxlen=_ROUNDS_TIMED)

    def run_round(self, meanwhile: Callable[[], None]) -> None:
        """Write a pattern, compute, and check both. `meanwhile` is called while the GPU works."""
        session, pattern = self._session, Pattern.numbered(self._rounds)
        pattern.fill(session, self._memory)
        session.clear(self._results)
        session.start_timed(self._compute)
        meanwhile()
        self._latest_s.append(session.elapsed_s())
        if wrong := count_differences(session.read(self._results), self._due):
            cause = f"a wrong result: {wrong:,} of {self._threads:,} threads computed another"
            raise NotPassed(FAIL, cause, "take the GPU out of service")
        pattern.require(session, self._memory, "in its memory")
        self._rounds += 1

    @property
    def compute_gop_s(self) -> float:
        """Of the latest rounds, when the GPU is warmest."""
        operations = self._threads * _STEPS * _MULTIPLY_ADDS_IN_A_STEP
        return round(operations / statistics.median(self._latest_s) / 1e9, 1)

    @property
    def checked_gb(self) -> float:
        return round(self._rounds * self._memory.size / 1e9, 3)


def compute_arguments(address: int, steps: int) -> tuple[object, ...]:
    return c_uint64(address), c_uint32(steps), c_uint32(_FACTOR), c_uint32(_OFFSET), c_float(2)


def results_due(threads: int, steps: int) -> bytes:
    """Return what the kernel `compute` must store, without taking each step."""
    # The steps add up to one: x * factor^steps + offset * (factor^steps - 1) / (factor - 1).
    factor = pow(_FACTOR, steps, (WORD_MASK + 1) * (_FACTOR - 1))
    offset = _OFFSET * ((factor - 1) // (_FACTOR - 1))
    floats = array("f", [thread + 2 * steps + 1 for thread in range(BLOCK_THREADS)])
    bits = array("I", floats.tobytes())
    words = [((x * factor + offset) & WORD_MASK) ^ bits[x % BLOCK_THREADS] for x in range(threads)]
    return array("I", words).tobytes()
