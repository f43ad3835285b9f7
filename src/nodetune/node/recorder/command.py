"""`nodetune-node why`."""

from __future__ import annotations

import socket
import sys

from nodetune.model import documents
from nodetune.node.recorder import watch as watching
from nodetune.node.recorder.attribution import question, text
from nodetune.node.recorder.recall import recall


def why(pod: str | None, since: str | None, at: str | None, watch: str | None, json: bool) -> None:
    asked = question.parse(pod, since, at, watch)
    found = None if asked.watch_s else recall(asked.pod, asked.seconds, asked.end_s)
    if found is None:
        seconds = asked.watch_s or question.DEFAULT_WATCH_S
        print(f"Watching for {seconds} s", file=sys.stderr)
        found = watching.watch(asked.pod, seconds)
        if not asked.watch_s:
            found["notes"].append(text.NO_RECORDER)
    hosts = {socket.gethostname(): found}
    print(documents.dump({"hosts": hosts}) if json else text.describe(hosts, asked.pod), end="")
    if not asked.is_answered_by([found]):
        sys.exit(1)
