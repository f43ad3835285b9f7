"""Bounds JSON on its way to ijson, whose cost grows with the square of the depth or of a key."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from nodetune.model.errors import InputError

_DEEPEST, _LONGEST_TOKEN = 32, 64 << 10
_QUOTE = ord('"')
_STEPS, _IS_MARK = np.zeros(256, np.int8), np.zeros(256, bool)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_IS_MARK[list(b'[{]}",')] = True


class BoundedJson:
    """Passes chunks on, and raises InputError at the first that goes past a limit."""

    def __init__(self, source: object, chunks: Iterable[bytes]) -> None:
        self._source, self._chunks = source, chunks
        self.has_whole_value = False  # the reader has taken one, and asked for more
        self._depth = self._in_string = self._token_bytes = 0
        self._escape = b""  # a backslash that ended the last chunk

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._chunks:
            end = self._scan(chunk)
            if end and not self.has_whole_value:
                yield chunk[:end]
                self.has_whole_value, chunk = True, chunk[end:]
            if chunk:
                yield chunk

    def _scan(self, chunk: bytes) -> int:
        """Return where the first outermost value ends in this chunk, or 0."""
        plain = re.sub(rb"(?s)\\.", b"__", self._escape + chunk)[len(self._escape) :]
        self._escape = b"\\" if plain.endswith(b"\\") else b""
        codes = np.frombuffer(plain, np.uint8)
        marks = np.flatnonzero(_IS_MARK[codes])
        quotes = codes[marks] == _QUOTE
        in_string = np.logical_xor.accumulate(quotes) ^ bool(self._in_string)
        self._in_string ^= int(quotes.sum()) % 2
        marks = marks[quotes | ~in_string]

        lengths = np.diff(marks, prepend=-self._token_bytes, append=len(codes))
        self._token_bytes = int(lengths[-1])
        if lengths.max() > _LONGEST_TOKEN:
            limit = f"{_LONGEST_TOKEN >> 10} KiB"
            raise InputError(f"{self._source} has a name or a value of over {limit}")

        steps = _STEPS[codes[marks]]
        depths = self._depth + np.cumsum(steps, dtype=np.int32)
        self._depth += int(steps.sum())
        if depths.max(initial=0) > _DEEPEST:
            raise InputError(f"{self._source} is nested over {_DEEPEST} levels deep")
        ends = marks[(depths == 0) & (steps < 0)]
        return int(ends[0]) + 1 if len(ends) else 0
