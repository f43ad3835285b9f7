"""Reaches the node that this privileged pod runs on, without the API server."""

import os
import select
import subprocess
from collections.abc import Sequence

from nodetune.fleet.connectors.session import RELAY


class ProcessStream:
    def __init__(self, command: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe)

    def send(self, content: bytes) -> None:
        assert self._process.stdin
        self._process.stdin.write(content)
        self._process.stdin.flush()

    def receive(self, timeout_s: float) -> bytes:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], timeout_s)[0]:
            raise TimeoutError("the relay went silent")
        if not (content := os.read(self._process.stdout.fileno(), 1 << 16)):
            raise ConnectionError("the relay ended")
        return content

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class OwnNode:
    """A route for a session."""

    def __init__(self) -> None:
        self.pod_uids = os.environ.get("POD_UID", "").split()  # from the downward API

    def open(self, session: str) -> ProcessStream:
        return ProcessStream(RELAY)

    def close(self) -> None:
        """There is nothing to remove."""
