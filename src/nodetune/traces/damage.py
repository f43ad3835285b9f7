"""Keeps count of what cannot be read in a log, which is left out as long as it is little."""

from collections.abc import Iterable

from nodetune.model.errors import InputError

MOST_STRAYS = 0.05  # as a share of the samples
_FEW_PLACES, _FEW_ROWS, _MOST_SHOWN = 2, 10, 3


class Damage:
    def __init__(self) -> None:
        self._lines: set[int] = set()
        self._places = 0  # runs of consecutive lines
        self._first: InputError | None = None
        self._shown: dict[str, str] = {}

    def __contains__(self, line: int) -> bool:
        return line in self._lines

    def add(self, lines: Iterable[int], error: InputError) -> None:
        """Count lines that cannot be read. `error` is about the first of them."""
        self._first = self._first or error
        for line in lines:
            if line not in self._lines:
                self._places += 1 - (line - 1 in self._lines) - (line + 1 in self._lines)
                self._lines.add(line)

    def show(self, place: str, text: str) -> None:
        """Keep a line for the note, such as a tool's complaint. It never refuses the log."""
        if text not in self._shown:
            if len(self._shown) == _MOST_SHOWN:  # the last often says why the log ends
                self._shown.popitem()
            self._shown[text] = f"{place}: {text.strip()!r:.120}"

    def check(self, lines_read: int) -> None:
        """Refuse a log with so much damage that we may be reading it wrongly."""
        damaged, whole = len(self._lines), lines_read - len(self._lines)
        is_widespread = self._places > _FEW_PLACES + MOST_STRAYS * lines_read
        # A recorder that has failed may fill the rest of its log with errors.
        was_interrupted = self._places <= _FEW_PLACES and whole >= _FEW_ROWS
        if self._first and (is_widespread or (damaged >= whole and not was_interrupted)):
            raise self._first

    @property
    def notes(self) -> list[str]:
        notes = [f"Left out: {shown}." for shown in self._shown.values()]
        if self._first:
            lines = "1 line" if len(self._lines) == 1 else f"{len(self._lines)} lines, such as"
            notes.insert(0, f"Left out, as damaged, {lines}: {self._first}.")
        return notes
