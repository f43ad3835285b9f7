"""Versioned JSON, for everything that nodetune stores or prints."""

from __future__ import annotations

import json
from typing import Any

from nodetune.model.errors import InputError, LaterFormat

VERSION = 1


def dump(body: dict[str, Any]) -> str:
    return json.dumps({"version": VERSION, **body}, indent=2) + "\n"


def load(text: str | bytes, source: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}") from None
    version = document.pop("version", None) if isinstance(document, dict) else None
    if version != VERSION:
        kind = LaterFormat if isinstance(version, int) and version > VERSION else InputError
        raise kind(
            f"{source} has format version {version!r}, and this release reads {VERSION}",
            hint="upgrade nodetune",
        )
    return dict(document)


def merge(earlier: Any, later: Any) -> Any:
    """Merge two tables key by key, at every depth. Any other later value replaces the earlier."""
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return {**earlier, **{key: merge(earlier.get(key), value) for key, value in later.items()}}
