"""Keeps two runs from changing one node at once.

A run is many commands. It is known by the process that serves its connection, so that its hold on
the node ends when it does, however it ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator

from nodetune.errors import NodetuneError
from nodetune.model import documents, paths
from nodetune.node import commands, files

# What stands between a connection and the command that it runs.
_WRAPPERS = {"sh", "bash", "dash", "ash", "zsh", "ksh", "fish", "tcsh", "sudo", "su", "doas", "env"}
_INIT = 1


@contextlib.contextmanager
def exclusive(path: str) -> Iterator[None]:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def claim(root: str = "") -> None:
    """Also waits for the last command of a run that has died."""
    with exclusive(root + paths.LOCK):
        ours, stored = _connection(), files.read(root + paths.HOLDER)
        holder = documents.load(stored, paths.HOLDER) if stored else {"pid": ours}
        if holder["pid"] != ours and _process(holder["pid"])[2] == holder["started"]:
            if holder["pid"] == _INIT:
                raise NodetuneError("another run is rebooting this node")
            raise NodetuneError(
                "another run is changing this node",
                hint=f"wait for it; if it is gone, end process {holder['pid']} on the node",
            )
        if ours != _INIT:  # an orphan's connection has ended
            _hand_to(ours, root)


def reboot() -> None:
    claim()
    # On a timer, so that the command answers before the connection goes.
    timer = ["systemd-run", "--on-active=3", "--timer-property=AccuracySec=100ms"]
    commands.run([*timer, "systemctl", "reboot"])
    _hand_to(_INIT, "")


def _hand_to(pid: int, root: str) -> None:
    holder = {"pid": pid, "started": _process(pid)[2]}
    files.write(root + paths.HOLDER, documents.dump(holder).encode())


def _connection() -> int:
    pid = os.getppid()
    while pid > _INIT and (process := _process(pid))[0] in _WRAPPERS:
        pid = process[1]
    return max(pid, _INIT)


def _process(pid: int) -> tuple[str, int, str | None]:
    """Its name, its parent and when it started."""
    name, _, rest = files.read(f"/proc/{pid}/stat").partition("(")[2].rpartition(") ")
    fields = rest.split()
    return (name, int(fields[1]), fields[19]) if fields and fields[0] != "Z" else ("", 0, None)
