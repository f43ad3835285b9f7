"""Streams CSV as tools and spreadsheets save it, and refuses what could be read in two ways."""

import contextlib
import csv
import io
import itertools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from nodetune.model.errors import InputError
from nodetune.traces import cells
from nodetune.traces.damage import Damage

Array = NDArray[Any]
BLOCK_CHARS = 2 << 20
_LONGEST_LINE, _HEAD_LINES, _MOST_TITLE_ROWS = 1 << 20, 2000, 50
DELIMITERS = ",;\t|"
OTHER_COLUMNS = "so another recording starts there; split the file"
_MOST_COLUMNS, _MOST_BAD_CELLS = 10_000, 2000
# What nvidia-smi writes in place of a row.
_COMPLAINT = r"(Unable to |Failed to |No devices |NVIDIA-SMI has )"
# Comments, and what a terminal writes between rows.
REMARK = r"^(#( |$)|```|\^C|WARNING|Warning)"
# A shell's prompt, and what `date` prints in a loop.
SHELL_LINE = re.compile(
    r"\$( |$)|(?>.*?\w@[\w.-]).*[$#%]( |$)|.*\d:\d\d:\d\d\S*+( [A-Z]++)*+( \d{4})?$"
)
# With the letter before it. It is short, since a run of accents takes quadratic time to normalize.
_NOT_ASCII = re.compile(r"[A-Za-z]?[^\x00-\x7f]{1,64}")
# Most cells, which float() reads as `cells.number` would. The second leaves out such as 1.200.
_PLAIN = re.compile(r"\d++(?:\.\d++)?", re.ASCII)
_PLAIN_WITH_ANY_MARK = re.compile(rf"(?!\d{{1,3}}\.\d{{3}}$){_PLAIN.pattern}", re.ASCII)
# A cell of a row of units, which may stand below the header.
_UNIT = re.compile(
    r"(?i)[\[(]?(%|percent|[mun]?s|sec|seconds|w|watts?|[kmg]hz|[kmg]i?b(/s)?|°?c|-*)[\])]?"
)
LOST_TEXT = "\N{REPLACEMENT CHARACTER}"


class Text:
    """A file's text, in blocks of whole lines. Its first lines tell its format."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self.path, self._stream = path, stream
        self._first = self._block()
        self.head = self._first.split("\n", _HEAD_LINES)[:_HEAD_LINES]

    def blocks(self, skip_lines: int = 0) -> Iterator[str]:
        yield "".join(self._first.split("\n", skip_lines)[skip_lines:])
        yield from iter(self._block, "")

    def _block(self) -> str:
        block = self._stream.read(BLOCK_CHARS) + self._stream.readline(_LONGEST_LINE)
        if block.count('"') % 2:  # a quoted cell may go on in the next line
            block += self._stream.readline(_LONGEST_LINE)
        if "\0" in block:  # what a crash leaves of the writes that it lost
            block = re.sub("\0+", LOST_TEXT, block)
        if not block.isascii():
            # No-break spaces and full-width digits become plain ones.
            block = _NOT_ASCII.sub(lambda run: unicodedata.normalize("NFKC", run[0]), block)
        return block.rstrip("\x1a")


class Header(NamedTuple):
    delimiter: str
    line: int  # its last one, or 0 where the file has none
    titles: list[str]


def headers(text: Text) -> Iterator[Header]:
    """Yield each way to read one of the first lines as a header, the likeliest first."""
    for number, line in enumerate(text.head[:_MOST_TITLE_ROWS], 1):
        if max(map(line.count, DELIMITERS)) >= _MOST_COLUMNS:
            raise InputError(f"{text.path}, line {number} has over {_MOST_COLUMNS} columns")
        near = text.head[number - 1 : number + 1]
        usable = [delimiter for delimiter in DELIMITERS if delimiter in line] or [";"]
        widths = {d: min(len(split(each, d)) for each in near if each or not line) for d in usable}
        for delimiter in sorted(usable, key=widths.__getitem__, reverse=True):
            yield _with_units(Header(delimiter, number, split(line, delimiter)), near[-1])


def _with_units(header: Header, below: str) -> Header:
    """Take the line below a header into it, if that holds only units."""
    units = split(below, header.delimiter)
    if not (any(units) and all(map(_UNIT.fullmatch, units))):
        return header
    titles = list(header.titles)
    for at, unit in enumerate(units[: len(titles)]):
        # Only these change how a figure is read.
        if re.search("(?i)%|percent", unit) and "%" not in titles[at]:
            titles[at] += " [%]"
        elif column_name(unit) == "ms" and not column_name(titles[at]).endswith("_ms"):
            titles[at] += " [ms]"
    return Header(header.delimiter, header.line + 1, titles)


def split(line: str, delimiter: str) -> list[str]:
    row = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(row)]


def column_name(title: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", title.lower()))


class Table:
    def __init__(
        self, path: Path, header: Header, blocks: Iterable[str], damage: Damage | None = None
    ) -> None:
        """`blocks` are the text below the header. Only a log may have `damage`."""
        self.path, self.header, self._blocks, self.damage = path, header, blocks, damage
        self.names = [column_name(title) for title in header.titles]
        self._named = max(at + 1 for at, title in enumerate(header.titles) if title)
        self.gaps: list[int] = []  # the first lines that stand where a row may be missing
        self._lines_read = 0  # rows, and lines that should have been
        self.repeats: list[int] = []  # the first lines that repeat the header

    @cached_property
    def first(self) -> "Batch":
        if batch := next(self._batches, None):
            return batch
        raise InputError(f"{self.path} has no rows under its header")

    def __iter__(self) -> Iterator["Batch"]:
        return itertools.chain([self.first], self._batches)

    def reject(self, lines: Iterable[int], error: InputError) -> None:
        """Count lines of a log as damaged. Any other table is refused."""
        if not self.damage:
            raise error
        self.damage.add(lines, error)

    @cached_property
    def decimal_mark(self) -> str | None:
        every = (cell for at in range(self._named) for cell in self.first.distinct(at)[:5000])
        marks = cells.decimal_marks(every) or ({"."} if self.header.delimiter == "," else set())
        return marks.pop() if len(marks) == 1 else None

    @cached_property
    def _batches(self) -> Iterator["Batch"]:
        return filter(len, self._read())

    def _read(self) -> Iterator["Batch"]:
        line = self.header.line
        for block in filter(None, self._blocks):
            batch = self._data_rows(self._split_regular(block, line) or self._split(block, line))
            self._lines_read += len(batch)
            yield batch
            line += block.count("\n")
            if self.damage:
                self.damage.check(self._lines_read)

    def _split_regular(self, block: str, line: int) -> "Batch | None":
        """Split quickly, unless a row has an unusual number of cells, or unusual quotes."""
        if ' "' in block or block.count('"') % 2 or self._named < len(self.names):
            return None
        texts = block.split("\n")
        filled = np.flatnonzero(np.fromiter(map(len, texts), int))  # loadtxt skips the others
        if not len(filled):
            return None
        # Numbering the cells as they are read keeps only the distinct ones in memory.
        numberings = [_numbering() for _ in range(self._named)]
        try:
            codes = np.loadtxt(
                texts,
                np.intp,
                comments=None,
                delimiter=self.header.delimiter,
                quotechar='"',
                converters={at: each.__getitem__ for at, each in enumerate(numberings)},
                ndmin=2,
                encoding=None,
            )
        except ValueError:
            return None
        if codes.shape != (len(filled), self._named):
            return None
        columns = [_Column.of(*pair) for pair in zip(numberings, codes.T, strict=True)]
        return Batch(self, columns, line + 1 + filled)

    def _split(self, block: str, line: int) -> "Batch":
        width, rows, lines = self._named, [], []
        if self.damage and block.count('"') % 2:  # a stray quote would swallow the lines after it
            each = block.split("\n")
            block = "\n".join(t.replace('"', "'") if t.count('"') % 2 else t for t in each)
        cut_line = line + block.count("\n") + 1 if self.damage else None
        for number, row in self._csv_rows(block, line):
            if len(row) >= width and not "".join(row[width:]).strip():
                rows.append(row[:width])
                lines.append(number)
            elif not self._is_remark(row):
                self._skip_misfit(number, row, is_cut=number == cut_line)
        columns = list(zip(*rows, strict=True)) or [()] * width
        return Batch(self, [*map(_Column.encode, columns)], np.array(lines, int))

    def _csv_rows(self, block: str, line: int) -> Iterator[tuple[int, list[str]]]:
        delimiter = self.header.delimiter
        reader = csv.reader(io.StringIO(block), delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                yield line + reader.line_num, row
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line + reader.line_num}: {error}") from None

    def _skip_misfit(self, line: int, row: list[str], *, is_cut: bool) -> None:
        """Leave out a line that has more or fewer cells than the header."""
        text = " ".join(row).strip()
        self._skip(line, text)
        if not (is_cut or re.search(_COMPLAINT, text)):
            self._lines_read += 1
            cause = f"{self.path}, line {line} has {len(row)} cells, and the header {self._named}"
            hint = "if it has decimal commas, save with semicolons" if row[self._named :] else ""
            self.reject([line], InputError(cause, hint))

    def _skip(self, line: int, text: str) -> None:
        if len(self.gaps) < _HEAD_LINES:
            self.gaps.append(line)
        if self.damage:
            self.damage.show(f"line {line}", text)

    def _data_rows(self, batch: "Batch") -> "Batch":
        """Drop repeated headers, remarks and blank rows."""
        if batch.has_only_digits(0) and not cells.STAMP.fullmatch(self.header.titles[0]):
            return batch  # none of those starts with a number
        repeated = self._repeated_headers(batch)
        self.repeats += batch.lines[repeated][: _HEAD_LINES - len(self.repeats)].tolist()
        if not (repeated.any() or batch.matches(0, f"$|{_COMPLAINT}|{REMARK}").any()):
            return batch  # the usual case, told in one pass
        blank = batch.matches(0, "^$")
        for at in range(1, self._named if blank.any() else 0):
            blank &= batch.matches(at, "^$")
        complaints = batch.matches(0, f"^{_COMPLAINT}")
        for row in np.flatnonzero(complaints)[:_HEAD_LINES]:
            self._skip(int(batch.lines[row]), batch.cell(0, row))
        skipped = repeated | blank | complaints | batch.matches(0, REMARK)
        return batch.only(np.flatnonzero(~skipped))

    def _repeated_headers(self, batch: "Batch") -> Array:
        """Find the header's repeats, and refuse one that goes on with other columns."""
        titles, last = self.header.titles, self._named - 1
        # A script may have put the time before each line, the header's included.
        first = int(last > 1 and bool(cells.STAMP.fullmatch(titles[0])))
        second = min(first + 1, last)
        repeated = batch.equals(first, titles[first])
        if not repeated.any():
            return repeated
        repeated &= batch.equals(second, titles[second])
        for at in range(second + 1, self._named if repeated.any() else 0):
            if (other := repeated & ~batch.equals(at, titles[at])).any():
                raise batch.error(at, other, OTHER_COLUMNS)
        return repeated

    def _is_remark(self, row: list[str]) -> bool:
        line = "".join(row).strip()
        if self.damage and len(row) == 1 and SHELL_LINE.match(line[:200]):
            return True
        return not line or bool(re.match(REMARK, line))


class _Column(NamedTuple):
    distinct: list[str]  # its cells, each once
    codes: Array  # each row's position in `distinct`

    @classmethod
    def of(cls, distinct: Iterable[str], codes: Array) -> "_Column":
        return cls([*map(str.strip, distinct)], codes)

    @classmethod
    def encode(cls, texts: Iterable[str]) -> "_Column":
        numbering = _numbering()
        codes = np.fromiter(map(numbering.__getitem__, texts), np.intp)
        return cls.of(numbering, codes)

    def only(self, rows: Array) -> "_Column":
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return _Column([self.distinct[code] for code in used.tolist()], codes)

    def texts(self) -> Iterator[str]:
        return map(self.distinct.__getitem__, self.codes.tolist())


def _numbering() -> dict[str, int]:
    """Return a mapping that gives each new cell the next number."""
    return defaultdict(itertools.count().__next__)


class Batch:
    """Some rows of a table. Each distinct cell of a column is parsed once."""

    def __init__(self, table: Table, columns: list[_Column], lines: Array) -> None:
        self._table, self._columns, self.lines = table, columns, lines

    def __len__(self) -> int:
        return len(self.lines)

    def only(self, rows: Array) -> "Batch":
        if len(rows) == len(self):
            return self
        return Batch(self._table, [c.only(rows) for c in self._columns], self.lines[rows])

    def joined(self, first: int, second: int) -> "Batch":
        """Return the rows with a second column appended to the first, as a time to its date."""
        columns = list(self._columns)
        pairs = zip(columns[first].texts(), columns[second].texts(), strict=True)
        columns[first] = _Column.encode(map(" ".join, pairs))
        return Batch(self._table, columns, self.lines)

    def cell(self, at: int, row: int) -> str:
        distinct, codes = self._columns[at]
        return distinct[int(codes[row])]

    def distinct(self, at: int) -> list[str]:
        return self._columns[at].distinct

    def codes(self, at: int) -> Array:
        """Return each row's position in `distinct`."""
        return self._columns[at].codes

    def has_only_digits(self, at: int) -> bool:
        """Tell at little cost whether every cell is made of digits and points."""
        distinct = self.distinct(at)
        return all(distinct) and "".join(distinct).encode().replace(b".", b"").isdigit()

    def matches(self, at: int, pattern: str) -> Array:
        """Find the rows whose cell starts with this pattern."""
        return _where(map(re.compile(pattern).match, self.distinct(at)))[self.codes(at)]

    def equals(self, at: int, text: str) -> Array:
        same = map(text.lower().__eq__, map(str.lower, self.distinct(at)))
        return np.fromiter(same, bool)[self.codes(at)]

    def parse(self, at: int, parse: Callable[[str], float], known: Array | None = None) -> Array:
        """Parse a column. `known` has values for `distinct`, and NaN for those left to parse."""
        distinct, codes = self._columns[at]
        values = np.full(len(distinct), math.nan) if known is None else known
        causes: dict[int, str] = {}
        for code in np.flatnonzero(np.isnan(values)).tolist():
            try:
                values[code] = parse(distinct[code])
            except ValueError as error:
                causes[code] = str(error)
                if len(causes) > _MOST_BAD_CELLS:
                    raise self.error(at, codes == min(causes), causes[min(causes)]) from None
        if causes:
            self.reject(at, np.isin(codes, [*causes]), causes[min(causes)])
        return values[codes]

    def numbers(self, at: int, *, percent: bool = False, strict: bool = True) -> Array:
        """Parse a column of numbers. Unless `strict`, what is not a number is unknown."""
        mark = self._table.decimal_mark
        if mark == "." and self.has_only_digits(at):
            with contextlib.suppress(ValueError):  # such as 1.2.3, which is named below
                return np.fromiter(map(float, self.distinct(at)), float)[self.codes(at)]

        def parse(cell: str) -> float:
            with contextlib.suppress(*() if strict else (ValueError,)):
                return cells.number(cell, mark, percent=percent)
            return math.nan

        unit = " %" if percent else " W"
        bare = [cell.rstrip(unit) for cell in self.distinct(at)]
        plain = _where(map((_PLAIN if mark == "." else _PLAIN_WITH_ANY_MARK).fullmatch, bare))
        known = np.full(len(bare), math.nan)
        known[plain] = np.fromiter(map(float, itertools.compress(bare, plain.tolist())), float)
        return self.parse(at, parse, known)

    def moments(self, at: int, day_first: bool | None) -> Array:
        """Parse a column of dates and times, as seconds since 1970."""
        known = np.fromiter(map(cells.iso_moment, self.distinct(at)), float)
        return self.parse(at, lambda cell: cells.moment(cell, day_first), known)

    def reject(self, at: int, rows: Array, cause: str) -> None:
        """Take these rows' cells as damaged, which only a log's may be."""
        if rows.any():
            self._table.reject(self.lines[rows].tolist(), self.error(at, rows, cause))

    def error(self, at: int, rows: Array, cause: str) -> InputError:
        """Return an error about the first of `rows`."""
        row, table = int(rows.argmax()), self._table
        place = f"{table.path}, line {self.lines[row]}: {table.header.titles[at]:.60}"
        cell = self.cell(at, row)
        return InputError(f"{place} is {cell!r:.40}, {cause}" if cell else f"{place} is empty")


def _where(matches: Iterable[re.Match[str] | None]) -> Array:
    return np.fromiter(matches, bool)
