"""Reads the driver's Xid events from the kernel's log. NVML reports only those still to come."""

from __future__ import annotations

import contextlib
import os
import re

from nodetune.model.errors import NodetuneError
from nodetune.node.gpu.health.readings import Xid
from nodetune.node.linux import commands

_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:]+)[^)]*\): (\d+),? ?(.*)")
# Xid 79 in all but name: the driver logs these where it has no GPU left to raise one for.
_FALLEN_OFF = re.compile(
    r"NVRM: (?:The NVIDIA )?GPU (?:at )?(?:PCI:)?([0-9a-fA-F:]+)\.\d.*fallen off the bus"
)
_DRIVER_LOADED = "NVRM: loading NVIDIA"
_JOURNAL = ["journalctl", "--dmesg", "--quiet", "--output=cat", "--grep=NVRM"]
_RECORD_BYTES = 8192


def xids(root: str = "") -> tuple[list[Xid], str | None]:
    """Return the distinct events since the driver was loaded, and why some may be missing."""
    try:
        records, gap = _ring_buffer(f"{root}/dev/kmsg"), None
        if not (records and records[0][0] == 0):
            gap = "the kernel's log no longer reaches back to the driver's start"
    except OSError as error:
        records, gap = [], f"cannot read /dev/kmsg: {error.strerror}"
    messages = [message for _, message in records]
    if gap:
        with contextlib.suppress(NodetuneError):  # it also fails where nothing matches
            messages = commands.run(_JOURNAL, 30).splitlines() + messages
    events: dict[tuple[str, int, bool], str] = {}
    for message in messages:
        if message.startswith(_DRIVER_LOADED):
            events, gap = {}, None
        elif found := _XID.match(message):
            # The latest of each kind, where a fatal NVLink error is a kind of its own.
            events[found[1], int(found[2]), "Nonfatal" in found[3]] = found[3]
        elif found := _FALLEN_OFF.match(message):
            events[found[1], 79, False] = ""
    listed = [Xid(f"{pci.lower()}.0", code, text) for (pci, code, _), text in events.items()]
    return listed, gap


def _ring_buffer(path: str) -> list[tuple[int, str]]:
    """Return each record's sequence number and message."""
    chunks = []
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
        while True:
            with contextlib.suppress(BrokenPipeError):  # a record was overwritten meanwhile
                if not (chunk := log.read(_RECORD_BYTES)):
                    break
                chunks.append(chunk)
    text = b"".join(chunks).decode(errors="replace")
    return [(int(n), message) for n, message in re.findall(r"(?m)^\d+,(\d+),[^;\n]*;(.*)", text)]
