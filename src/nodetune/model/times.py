"""Parses a time as people and tools write it, in an option or in a recording."""

from __future__ import annotations

import re
from datetime import datetime

# The one form that dateutil would guess at, such as 01/02/2025.
YEAR_LAST = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-])(\d\d?)\2(\d\d|\d{4})\b")


class AmbiguousDateError(ValueError):
    """Its day and month could be either way round."""


def parse(text: str, default: datetime, day_first: bool | None = None) -> datetime:
    """Parse a time, or raise ValueError. What it leaves out is taken from `default`.

    `day_first` is the order of a date that ends with its year. A zone's name that does not tell
    its offset, such as CST, gives a time with no zone.
    """
    from dateutil import parser  # late, since a node's services have no use for it

    date = YEAR_LAST.search(text)
    if date and day_first is None and int(date[1]) != int(date[3]):
        raise AmbiguousDateError(text)
    try:
        return parser.parse(
            # dateutil would take GMT+2 for two hours behind, as POSIX does.
            re.sub(r"(GMT|UTC)(?=[+-])", "", text),
            default=default,
            dayfirst=bool(date and day_first),
            tzinfos=lambda name, offset: offset,
        )
    except ArithmeticError as error:
        raise ValueError(text) from error
