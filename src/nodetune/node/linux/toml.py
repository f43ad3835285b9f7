"""Reads a node's TOML files into plain values."""

from __future__ import annotations

import copy
from functools import lru_cache
from typing import Any


def parse(text: str) -> dict[str, Any]:
    """Raises what tomlkit does for text that is not TOML."""
    return copy.deepcopy(_parsed(text))


@lru_cache(maxsize=16)  # a run reads each file many times, and a fleet's hosts have the same ones
def _parsed(text: str) -> dict[str, Any]:
    # Snapshots are taken with the standard library alone, and parse no TOML.
    import tomlkit

    return tomlkit.parse(text.removeprefix("\ufeff")).unwrap()
