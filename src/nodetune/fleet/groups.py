"""Groups hosts, so that a report on a fleet says each thing once."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from more_itertools import map_reduce

Key = TypeVar("Key", bound=Hashable)
_NAMES_LISTED = 8


def grouped(pairs: Iterable[tuple[str, Key]]) -> dict[Key, list[str]]:
    """Return the hosts of each key, from (host, key) pairs, with the largest group first."""
    groups = map_reduce(pairs, lambda pair: pair[1], lambda pair: pair[0])
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first(items: Sequence[object], most: int = 3) -> str:
    """Return a list such as `a, b, c and 5 more`."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def names(hosts: Sequence[str], *, every: bool = False) -> str:
    return first(hosts, len(hosts) if every or len(hosts) <= _NAMES_LISTED else _NAMES_LISTED // 2)


def totals(states: Sequence[str]) -> str:
    """Return a summary such as `200 hosts: 198 tuned, 2 failed`."""
    counts = ", ".join(f"{n:,} {state}" for state, n in Counter(states).most_common())
    return f"{count(len(states), 'host')}: {counts}"
