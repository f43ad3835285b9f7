"""Reads what a command printed with --json."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nodetune.files.text_files import read_text
from nodetune.model import documents
from nodetune.model.errors import InputError

LIMIT_MIB = 512  # a large fleet's report is over 100 MB


@contextmanager
def saved_json(path: Path, command: str, what: str) -> Iterator[dict[str, Any]]:
    """Yield a command's saved output. A failure to find `what` in it is bad input."""
    content = read_text(path, LIMIT_MIB, "baseline")
    try:
        yield documents.load(content, str(path))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        hint = f"save one with `nodetune {command} --json`"
        raise InputError(f"{path} holds no {what}", hint=hint) from None
