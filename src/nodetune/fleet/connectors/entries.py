"""Merges the data of all the inventory's entries that reach one node.

pyinfra keeps only the last entry's data, but the groups of them all. So each entry's data travels
to the host on the name of the connector's group.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from nodetune.model.errors import InputError

GROUP = "@kubernetes"


class InventoryEntry(str):
    """The name of the connector's group, with the entry that put a node in it."""

    text: str  # as the inventory has it
    by_name: bool
    data: dict[str, Any]  # pyinfra adds the inventory's to it

    @classmethod
    def of(cls, text: str, data: dict[str, Any], *, by_name: bool) -> "InventoryEntry":
        entry = cls(GROUP)
        entry.text, entry.data, entry.by_name = text, data, by_name
        return entry


def merged_data(host: str, groups: Iterable[str]) -> dict[str, Any]:
    """Return a host's data. A named node outranks a selector, and equals must agree."""
    entries = [group for group in groups if isinstance(group, InventoryEntry)]
    return dict(_merge(host, "", [(entry, entry.data) for entry in entries]))


def _merge(host: str, path: str, values: list[tuple[InventoryEntry, Any]]) -> Any:
    if all(isinstance(value, Mapping) for _, value in values):
        by_key: dict[str, list[tuple[InventoryEntry, Any]]] = {}
        for entry, mapping in values:
            for key, value in mapping.items():
                by_key.setdefault(key, []).append((entry, value))
        return {key: _merge(host, f"{path}.{key}", found) for key, found in by_key.items()}
    named = [(entry, value) for entry, value in values if entry.by_name]
    (first, chosen), *others = named or values
    for entry, value in others:
        if value != chosen:  # the values are not quoted, since one can be a password
            raise InputError(
                f"{first.text} and {entry.text} both reach {host}, and disagree on {path[1:]}",
                hint="make them agree, or set that key on the node by its name",
            )
    return chosen
