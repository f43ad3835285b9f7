"""Prints to a terminal, without interpreting markup or control characters in names."""

import importlib.metadata
import re
from datetime import UTC, datetime

from rich.console import Console
from rich.text import Text

# A name that was folded or cut to fit could not be searched for. It is only a limit: print
# nothing that stretches to the console's width, such as a rule or a panel.
_WIDTH_OF_A_PIPE = 1000


def console(*, stderr: bool = False) -> Console:
    out = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not out.is_terminal:
        out.width = _WIDTH_OF_A_PIPE
    return out


def heading() -> str:
    """Return the first line of a report."""
    version = importlib.metadata.version("nodetune")
    return f"nodetune {version}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC"


def plain(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def printable(text: str) -> str:
    """Replace control characters, which could steer a terminal and which XML forbids."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
