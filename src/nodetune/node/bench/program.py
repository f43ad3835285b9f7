"""One run of the user's command, and the readings of the metric that it prints."""

from __future__ import annotations

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time
from collections import deque
from collections.abc import Callable

from nodetune.model.errors import NodetuneError
from nodetune.node.bench.figures import figure_in

_ROWS_AND_COLUMNS = struct.pack("HHHH", 50, 200, 0, 0)
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_LONGEST_LINE, _LINES_KEPT, _LONGEST_QUOTE = 4096, 5, 200


class Program:
    def __init__(
        self, command: str, metric: str | None, timeout_s: float, prepare: Callable[[], None]
    ) -> None:
        """Start it. `prepare` runs in the new process first."""
        self._metric = re.compile(metric) if metric else None
        self._timeout_s = timeout_s
        self._unfinished = b""
        self._last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._has_printed_metric = False
        # Programs hold their output back from a pipe, and not from a terminal.
        self._terminal, self._output = os.openpty()
        fcntl.ioctl(self._output, termios.TIOCSWINSZ, _ROWS_AND_COLUMNS)
        self._process = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,
            preexec_fn=prepare,
        )
        self.started_at = time.monotonic()
        self._ended = os.pidfd_open(self._process.pid)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for descriptor in (self._terminal, self._output, self._ended):
            os.close(descriptor)

    def next_readings(self) -> list[float]:
        """Wait for the next readings. Return none once the command has ended."""
        deadline = time.monotonic() + self._timeout_s
        while (left_s := deadline - time.monotonic()) > 0:
            ready = select.select([self._terminal, self._ended], [], [], left_s)[0]
            if self._terminal in ready:
                if found := self._readings_in(os.read(self._terminal, 1 << 16)):
                    return found
            elif ready:
                return self._readings_in(b"\n") or self._finish()
        if self._metric:
            what, hint = "printed nothing that --metric matches", "check the pattern"
        else:
            what, hint = "did not end", "give --metric for a command that keeps running"
        raise self._error(f"{what} in {self._timeout_s:g} s", f"{hint}, or raise --timeout")

    def _finish(self) -> list[float]:
        if status := self._process.wait():
            raise self._error(f"got signal {-status}" if status < 0 else f"exited with {status}")
        if self._metric and not self._has_printed_metric:
            raise self._error("ended, and printed nothing that --metric matches")
        return []

    def _readings_in(self, output: bytes) -> list[float]:
        # A progress bar ends its lines with a carriage return.
        *lines, unfinished = re.split(b"[\r\n]", self._unfinished + output)
        self._unfinished, found = unfinished[-_LONGEST_LINE:], []
        for line in filter(None, lines):
            text = _ESCAPES.sub("", line[-_LONGEST_LINE:].decode(errors="replace"))
            self._last_lines.append(text[-_LONGEST_QUOTE:])
            if self._metric and (match := self._metric.search(text)):
                found.append(self._figure(match))
        self._has_printed_metric |= bool(found)
        return found

    def _figure(self, match: re.Match[str]) -> float:
        try:
            return figure_in(match)
        except NodetuneError as error:
            raise self._error(str(error)) from None

    def _error(self, what: str, hint: str = "") -> NodetuneError:
        said = f". Its last output: {' | '.join(self._last_lines)}" if self._last_lines else ""
        return NodetuneError(f"the command {what}{said}", hint=hint)
