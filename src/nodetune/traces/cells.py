"""Parses numbers and times as tools and spreadsheets write them. A ValueError gives the cause."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime

from nodetune.model import times

_UNKNOWN = re.compile(
    r"[-?\N{EN DASH}\N{EM DASH}]*|\[[a-z /]+]|err!"
    r"|#?(n[/.]?a\.?|nan|null|none|undefined|unknown|not supported)"
    r"|gpu is lost|gpu requires reset|unknown error"
)
_UNIT = re.compile(r" ?(%|w|mhz|mib|s)$")
_PLAIN = re.compile(r"[+-]?(\d++[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(([.,' ])\d{3})(\2\d{3})*((?!\2)[.,]\d+)?", re.ASCII)
TIME_OF_DAY = re.compile(r"(\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)")
COMPACT = re.compile(r"(20\d\d)-?(\d\d)-?(\d\d)[_-]?(\d\d)[:_-]?(\d\d)[:_-]?(\d\d)")
STAMP = re.compile(r".*\d:\d\d:\d\d.*|1\d{9}[\d.]*")
_ANY_YEAR = datetime(2000, 1, 1)
_EPOCH, _EPOCH_IN_UTC = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST_TIME = 100  # in characters
_HOW_TO_WRITE = "write it like 2025-01-31 18:17:03, or give seconds in a column time_s"


def number(cell: str, decimal_mark: str | None, *, percent: bool = False) -> float:
    """Parse a number, which may have its unit. Return NaN for "N/A" and such."""
    text = re.sub(r"\s+", " ", cell.lower().lstrip("'"))
    text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").replace("\N{MINUS SIGN}", "-")
    if _UNKNOWN.fullmatch(text.removesuffix(" %")):
        return math.nan
    text = text.removesuffix("%").strip() if percent else _UNIT.sub("", text)
    # 1,234 is a decimal wherever a thousand is out of range.
    grouped = None if percent else _GROUPED.fullmatch(text)
    if grouped and _PLAIN.fullmatch(text):
        if not decimal_mark:
            raise ValueError(
                "which may or may not have a thousands separator; save the numbers without one"
            )
        grouped = None if grouped[2] == decimal_mark else grouped
    if not (grouped or _PLAIN.fullmatch(text)):
        raise ValueError("which is not a number")
    return float((text.replace(grouped[2], "") if grouped else text).replace(",", "."))


def is_number(cell: str) -> bool:
    try:
        return not math.isnan(number(cell, "."))
    except ValueError:
        return False


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks of those cells that can be read in only one way."""
    bare = (_UNIT.sub("", cell.lower()).strip() for cell in cells)
    clear = (cell for cell in bare if _PLAIN.fullmatch(cell) and not _GROUPED.fullmatch(cell))
    return {mark for cell in clear for mark in ".," if mark in cell}


def day_comes_first(cells: Iterable[str]) -> bool | None:
    """Infer the order of day and month in dates that end with the year, or return None."""
    for date in filter(None, map(times.YEAR_LAST.search, cells)):
        if date[2] == "." or max(int(date[1]), int(date[3])) > 12:
            return int(date[3]) <= 12
    return None


def moment(cell: str, day_first: bool | None = None) -> float:
    """Parse a date and time as seconds since 1970. One without a zone is taken as UTC."""
    if clock := TIME_OF_DAY.fullmatch(cell):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    try:
        return _since_1970(_date_and_time(cell, day_first))
    except times.AmbiguousDateError:
        cause = "whose day and month could be either way round"
    except ValueError:
        cause = "which is not a time"
    raise ValueError(f"{cause}; {_HOW_TO_WRITE}")


def iso_moment(cell: str) -> float:
    """Parse the form that tools write, many times faster than `moment`. Any other gives NaN."""
    try:
        return _since_1970(datetime.fromisoformat(cell.replace("/", "-")))
    except ValueError:
        return math.nan


def has_a_zone(cell: str, day_first: bool | None) -> bool:
    try:
        return _date_and_time(cell, day_first).tzinfo is not None
    except ValueError:
        return False


def _date_and_time(cell: str, day_first: bool | None) -> datetime:
    # A spreadsheet may have kept only minutes and seconds.
    if len(cell) > _LONGEST_TIME or not re.search(r"\d{4}|[A-Za-z]{3}|[/-]", cell):
        raise ValueError(cell)
    if compact := COMPACT.fullmatch(cell):
        cell = "".join(compact.groups())
    return times.parse(cell, _ANY_YEAR, day_first)


def _since_1970(time: datetime) -> float:
    return (time - (_EPOCH_IN_UTC if time.tzinfo else _EPOCH)).total_seconds()
