"""Finds the entries in which two profiles differ."""

import json
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

# Their values are stored as text, whether or not the profile quotes them.
_KERNEL_SETTINGS = ("kernel.sysctls.", "kernel.sysfs.")


class ProfileDifference(NamedTuple):
    key: str  # dotted, down to one entry of a table
    before: Any
    after: Any

    def __str__(self) -> str:
        if isinstance(self.before, tuple | list) and isinstance(self.after, tuple | list):
            sides = {
                "added": _missing_from(self.before, self.after),
                "removed": _missing_from(self.after, self.before),
            }
            if said := [f"{verb} {', '.join(items)}" for verb, items in sides.items() if items]:
                return f"{self.key}: {'; '.join(said)}"
        return f"{self.key}: {self.shown(self.before)} -> {self.shown(self.after)}"

    def shown(self, value: object) -> str:
        if value is None:
            return "unset"
        return str(value) if self.key.startswith(_KERNEL_SETTINGS) else json.dumps(value)


def compare(before: object, after: object, key: str = "") -> Iterator[ProfileDifference]:
    """Compare two profiles, or their values for `key`."""
    if before == after:
        return
    old, new = _entries(before), _entries(after)
    if old is None or new is None or not (old or new):
        yield ProfileDifference(key, before, after)
        return
    for name in old | new:
        yield from compare(old.get(name), new.get(name), f"{key}.{name}" if key else name)


def _entries(value: object) -> dict[str, Any] | None:
    """Return a table's entries, of which an unset one has none. Return None for a plain value."""
    if is_dataclass(value):
        # As in a profile's file, where the tables come last.
        keys = sorted(fields(value), key=lambda key: is_dataclass(key.default))
        return {key.name: getattr(value, key.name) for key in keys if key.compare}
    if value is None:
        return {}
    return value if isinstance(value, dict) else None


def _missing_from(one: Any, other: Any) -> list[str]:
    present = set(map(json.dumps, one))
    return [item for item in map(json.dumps, other) if item not in present]
