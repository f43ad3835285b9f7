"""Publishes the agent's state, to its files in /run and to systemd."""

from __future__ import annotations

import contextlib
import logging
import os
import time

from nodetune.model import documents, paths
from nodetune.model.errors import NodetuneError
from nodetune.node.linux import commands, files
from nodetune.node.tiers.agent import systemd
from nodetune.node.tiers.agent.status_file import AgentStatus

log = logging.getLogger(__name__)


class Reporter:
    """Writes the status files. After a failed write the agent goes on, and `repair` retries."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._attached = False
        self._status_text = self._first_attach_text = ""
        self._said: list[str] = []
        self._write_errors: list[str] = []

    def publish(self, status: AgentStatus) -> None:
        self._attached, self._status_text = status.attached, status.dump()
        first = self._root + paths.FIRST_ATTACH
        # Noted before the kubelet is let go, since a later restart of it would hide the order.
        if status.attached and not self._first_attach_text:
            times = {"attached_s": time.monotonic(), "kubelet_started_s": _kubelet_started_s()}
            self._first_attach_text = files.read(first) or documents.dump(times)
        state = (
            "attached over NRI" if status.attached else "not attached: ordering is not guaranteed"
        )
        lines = [state, f"mode {status.mode.name}: {status.mode.reason}", *status.warnings]
        for line in lines:
            if line not in self._said:
                log.info(line)
        if lines != self._said:
            systemd.notify(f"STATUS={'; '.join(lines)}")
        self._said = lines
        self.repair()

    def repair(self) -> None:
        """Write each file that does not hold what it should."""
        due = {paths.AGENT_STATUS: self._status_text}
        if self._first_attach_text:
            due[paths.FIRST_ATTACH] = self._first_attach_text
        if self._attached:
            due[paths.AGENT_ATTACHED] = ""
        else:
            with contextlib.suppress(OSError):
                files.remove(self._root + paths.AGENT_ATTACHED)
        errors = [error for path, text in due.items() if (error := _write(self._root + path, text))]
        for error in errors:
            if error not in self._write_errors:
                log.warning(error)
        self._write_errors = errors


def _write(path: str, text: str) -> str | None:
    """Return what went wrong, if anything did."""
    if os.path.exists(path) and files.read(path) == text:
        return None
    try:
        files.write(path, text.encode())
    except OSError as error:
        # Readers do better without the file than with an outdated one.
        with contextlib.suppress(OSError):
            files.remove(path)
        return f"cannot write {path}: {error.strerror}"
    return None


def _kubelet_started_s() -> float | None:
    try:
        started = commands.unit_property("kubelet.service", "ExecMainStartTimestampMonotonic")
    except NodetuneError:
        return None
    return int(started or 0) / 1e6 or None
