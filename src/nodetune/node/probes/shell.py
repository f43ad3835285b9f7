"""Runs a check's shell command on the node."""

from __future__ import annotations

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from subprocess import DEVNULL, PIPE
from typing import IO

from nodetune.model.errors import NodetuneError

_MOST_MIB = 8


def run(command: str, timeout_s: float) -> tuple[int, str, str]:
    """Return the exit status, standard output and standard error, with a character for a byte."""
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
    return process.returncode, stdout, stderr
