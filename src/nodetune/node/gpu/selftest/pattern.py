"""Fills a GPU's memory with words that each depend on their place, and checks them later."""

from __future__ import annotations

from array import array
from ctypes import c_uint32, c_uint64
from typing import NamedTuple

from nodetune.node.gpu.selftest.results import FAIL, NotPassed
from nodetune.node.gpu.selftest.session import WORD, Buffer, Session

WORD_MASK = 0xFFFFFFFF
_FACTOR = 2654435761  # it is odd, so no two words of a buffer are the same
_WORDS_READ_BY_THE_HOST = 256


class Pattern(NamedTuple):
    factor: int
    offset: int

    @classmethod
    def numbered(cls, number: int) -> Pattern:
        """Each odd pattern has the bits of the one before it inverted."""
        offset = (number // 2 + 1) * _FACTOR * _FACTOR
        factor, offset = (-_FACTOR, ~offset) if number % 2 else (_FACTOR, offset)
        return cls(factor & WORD_MASK, offset & WORD_MASK)

    def fill(self, session: Session, buffer: Buffer) -> None:
        session.kernel("fill", *self.arguments(buffer))()

    def require(self, session: Session, buffer: Buffer, when: str) -> None:
        """Raise NotPassed unless the buffer holds the pattern."""
        words = buffer.size // WORD
        session.kernel("check", *self.arguments(buffer), session.counter)()
        wrong = words - session.take_count()
        # The host reads some too, since both kernels could go wrong in the same way.
        first = max(0, words - _WORDS_READ_BY_THE_HOST)
        due = [(index * self.factor + self.offset) & WORD_MASK for index in range(first, words)]
        end = Buffer(buffer.address + first * WORD, len(due) * WORD)
        wrong = wrong or count_differences(session.read(end), array("I", due).tobytes())
        if wrong:
            cause = f"a wrong result: {wrong:,} of {words:,} words differ {when}"
            raise NotPassed(FAIL, cause, "take the GPU out of service")

    def arguments(self, buffer: Buffer) -> tuple[object, ...]:
        words = c_uint32(buffer.size // WORD)
        return c_uint64(buffer.address), words, c_uint32(self.factor), c_uint32(self.offset)


def count_differences(found: bytes, due: bytes) -> int:
    """Count the words that differ."""
    if found == due:
        return 0
    return sum(one != other for one, other in zip(array("I", found), array("I", due)))
