"""A set of CPU ids that knows the kernel's two spellings: lists and masks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import or_

from nodetune.model.errors import InputError

MAX_CPUS = 8192
_RANGE = re.compile(r"([0-9]+|N)(?:-([0-9]+|N)(?::([0-9]+)(?:/([0-9]+))?)?)?")


@dataclass(frozen=True)
class CpuSet:
    bits: int = 0

    @classmethod
    def of(cls, cpus: Iterable[int]) -> CpuSet:
        return cls(sum(1 << cpu for cpu in set(cpus)))

    @classmethod
    def union(cls, sets: Iterable[CpuSet]) -> CpuSet:
        return cls(reduce(or_, (cpus.bits for cpus in sets), 0))

    @classmethod
    @lru_cache(maxsize=4096)  # a fleet's hosts repeat the same few lists
    def parse(cls, text: str, last: int | None = None) -> CpuSet:
        """Read `0-3,8`, strides (`0-7:2`, `0-15:2/4`) and `N`, which stands for `last`."""
        text = text.strip(" \t\r\n\0")
        if text in ("", "(null)"):
            return cls()
        tight = re.sub(r" ?([-:/,]) ?", r"\1", re.sub(r"[ \t]+", " ", text))
        return cls.union(_parse_range(part, last) for part in re.split("[, ]", tight))

    @classmethod
    def from_mask(cls, text: str) -> CpuSet:
        groups = text.strip(" \t\r\n\0").split(",")
        digits = groups[0] + "".join(group.zfill(8) for group in groups[1:])
        if not re.fullmatch("[0-9a-fA-F]*", digits):
            raise InputError(f"{text[:40]!r} is not a CPU mask")
        bits = int(digits or "0", 16)
        if bits >> MAX_CPUS:
            raise InputError(f"a CPU mask is beyond the limit of {MAX_CPUS} CPUs")
        return cls(bits)

    def isdisjoint(self, other: CpuSet | str) -> bool:
        """Return whether no CPU is in both. Text is read as a list, such as `0-3,8`."""
        return not self & (CpuSet.parse(other) if isinstance(other, str) else other)

    def as_mask(self) -> str:
        shifts = range(0, max(self.bits.bit_length(), 1), 32)
        return ",".join(f"{self.bits >> shift & 0xFFFFFFFF:08x}" for shift in reversed(shifts))

    @property
    def first(self) -> int:
        return (self.bits & -self.bits).bit_length() - 1

    @property
    def last(self) -> int:
        return self.bits.bit_length() - 1

    def __str__(self) -> str:
        return _as_list(self.bits)

    def __repr__(self) -> str:
        return f"CpuSet({str(self)!r})"

    def __iter__(self) -> Iterator[int]:
        rest = self.bits
        while rest:
            lowest = rest & -rest
            yield lowest.bit_length() - 1
            rest ^= lowest

    def __len__(self) -> int:
        return bin(self.bits).count("1")

    def __bool__(self) -> bool:
        return self.bits != 0

    def __contains__(self, cpu: int) -> bool:
        return bool(self.bits >> cpu & 1)

    def __or__(self, other: CpuSet) -> CpuSet:
        return CpuSet(self.bits | other.bits)

    def __and__(self, other: CpuSet) -> CpuSet:
        return CpuSet(self.bits & other.bits)

    def __sub__(self, other: CpuSet) -> CpuSet:
        return CpuSet(self.bits & ~other.bits)

    def __le__(self, other: CpuSet) -> bool:
        return not self - other


@lru_cache(maxsize=4096)
def _as_list(bits: int) -> str:
    runs = (run.span() for run in re.finditer("1+", f"{bits:b}"[::-1]))
    return ",".join(f"{low}" if end - low == 1 else f"{low}-{end - 1}" for low, end in runs)


def _parse_range(part: str, last: int | None) -> CpuSet:
    match = _RANGE.fullmatch(part.upper())
    if not match:
        raise InputError(f"{part[:40]!r} is not a CPU or a range", hint="write it like 0-3,8")
    low_text, high_text, step_text, group_text = match.groups()
    low = _parse_number(low_text, last)
    high = _parse_number(high_text or low_text, last)
    if low > high:
        raise InputError(f"the range {part} runs backwards")
    if step_text is None:
        return CpuSet((2 << high) - (1 << low))
    used = _parse_number(step_text, last) if group_text else 1
    group = _parse_number(group_text or step_text, last)
    if not 0 < used <= group:
        raise InputError(f"the stride in {part} selects nothing or overlaps itself")
    return CpuSet.of(cpu for cpu in range(low, high + 1) if (cpu - low) % group < used)


def _parse_number(text: str, last: int | None) -> int:
    if text == "N":
        if last is None:
            raise InputError("N has no meaning without a machine")
        return last
    if len(text) > 9 or int(text) >= MAX_CPUS:
        raise InputError(f"CPU {text[:20]} is beyond the limit of {MAX_CPUS} CPUs")
    return int(text)
