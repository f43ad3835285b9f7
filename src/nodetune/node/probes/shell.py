"""Runs a check's shell command on the node."""

from __future__ import annotations

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from subprocess import DEVNULL, PIPE
from typing import IO, NamedTuple

from nodetune.model.errors import NodetuneError
from nodetune.node.function import node_function

_MOST_MIB = 8


class ShellResult(NamedTuple):
    status: int
    # In Latin-1, so that a character stands for a byte.
    stdout: str
    stderr: str


@node_function(takes_s=lambda timeout_s, **_: timeout_s)
def run(command: str, timeout_s: float) -> ShellResult:
    argv = ["timeout", "--signal=KILL", str(timeout_s), "/bin/sh", "-c", command]
    process = subprocess.Popen(argv, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)

    def read(stream: IO[bytes] | None) -> str:
        assert stream
        content = stream.read(_MOST_MIB << 20)
        if stream.read(1):
            os.killpg(process.pid, signal.SIGKILL)  # timeout leads a process group
            raise NodetuneError(f"`{command}` printed over the limit of {_MOST_MIB} MiB")
        return content.decode("latin-1")

    with process, ThreadPoolExecutor() as pool:
        stdout, stderr = pool.map(read, [process.stdout, process.stderr])
    return ShellResult(process.returncode, stdout, stderr)
