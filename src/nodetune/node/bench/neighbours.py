"""What the neighbours do. Each function returns work that a process repeats without end."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable

SPIN, MEMORY = "spin", "memory"
# For each pod. Sixteen of them hold 1 GiB, which no processor's cache does.
_BUFFER = 64 << 20


def _spin() -> Callable[[], object]:
    return lambda: None


def _stream_memory() -> Callable[[], object]:
    return functools.partial(mmap.mmap(-1, _BUFFER).move, 0, _BUFFER // 2, _BUFFER // 2)


LOADS = {SPIN: _spin, MEMORY: _stream_memory}
