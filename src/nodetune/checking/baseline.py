"""Reads the saved output of `verify` and `bench`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nodetune.files.text_files import read_text
from nodetune.model import documents
from nodetune.model.errors import InputError

LIMIT_MIB = 512  # a large fleet's report is over 100 MB
# Room for the difference between two runs on one healthy node.
_FACTOR, _ALLOWANCE_US = 2, 10


def timer_p99_limit_us(path: Path) -> int:
    """Return a latency limit, from the worst isolated CPU of any host in the baseline."""
    with saved_json(path, "verify", "jitter measurements") as saved:
        probed = [host["measurements"].get("jitter") for host in saved["hosts"].values()]
        runs = [run for jitter in probed if jitter for run in jitter["runs"] if run["timer"]]
        worst = max(run["timer"]["p99_us"] for run in runs if run["role"] == "isolated")
        return int(_FACTOR * worst + _ALLOWANCE_US)


@contextmanager
def saved_json(path: Path, command: str, what: str) -> Iterator[dict[str, Any]]:
    """Yield a command's saved output. A failure to find `what` in it is bad input."""
    content = read_text(path, LIMIT_MIB, "baseline")
    try:
        yield documents.load(content, str(path))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        hint = f"save one with `nodetune {command} --json`"
        raise InputError(f"{path} holds no {what}", hint=hint) from None
