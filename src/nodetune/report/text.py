"""Terminal output in which names from nodes and files stay text."""

import re

from rich.console import Console
from rich.text import Text


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def plain(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def printable(text: str) -> str:
    """Control characters could steer a terminal, and XML forbids them."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
