"""Runs a controller's commands in a transient unit, which outlasts the stream that carries them.

A restart of the kubelet or the runtime cuts a pod's streams. So a relay only copies lines between
its own standard streams and the server's socket, and the controller starts another relay when one
is cut. The server is the parent of each command, which makes it the holder of the node's lock.

Each request and each answer is a line of JSON. This file is sent whole, and imports only the
standard library.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import IO, Any

UNIT_PREFIX = "nodetune-session-"
# In the session's folder: the run's own pods, one UID a line. They are not the node's work.
POD_UIDS = "pod-uid"
# How long the server waits for a silent controller, once no command runs.
GRACE_S = 120
# The longest that an answer takes, and that a live controller stays silent.
POLL_S = 5
MOST_MIB = 64
_SILENT_S = 4 * POLL_S
_START_S = 60
# How often a command's limits are checked, and whether the server is still needed.
_CHECK_S = 1


class ShellJob(threading.Thread):
    """One command. Its output goes to files, since a daemon that it starts would hold a pipe."""

    def __init__(self, request: dict[str, Any], folder: str) -> None:
        super().__init__(daemon=True)
        self._request, self._folder = request, folder
        self.result: dict[str, Any] = {"running": True}

    def run(self) -> None:
        try:
            with self._file() as stdin, self._file() as stdout, self._file() as stderr:
                stdin.write(base64.b64decode(self._request["stdin"]))
                stdin.seek(0)
                self.result = self._execute(stdin, stdout, stderr)
        except (OSError, ValueError) as error:
            self.result = {"error": f"the command could not run: {error}"}

    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._folder)

    def _execute(self, stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes]) -> dict[str, Any]:
        argv = ["/bin/sh", "-c", self._request["command"]]
        process = subprocess.Popen(
            argv, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
        )
        deadline = time.monotonic() + (self._request["timeout_s"] or float("inf"))
        outputs = {"stdout": stdout, "stderr": stderr}
        # Waiting with a timeout polls, which would wake a CPU that a probe is measuring.
        waiter = threading.Thread(target=process.wait)
        waiter.start()
        while True:
            waiter.join(_CHECK_S)
            too_long = sum(os.fstat(f.fileno()).st_size for f in outputs.values()) > MOST_MIB << 20
            if too_long or (waiter.is_alive() and time.monotonic() > deadline):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                if too_long:
                    return {"error": f"the command printed over the limit of {MOST_MIB} MiB"}
                return {"timed_out": True}
            if not waiter.is_alive():
                break
        result: dict[str, Any] = {"status": process.returncode}
        for name, file in outputs.items():
            file.seek(0)
            result[name] = base64.b64encode(file.read(MOST_MIB << 20)).decode()
        return result


class Server:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._instance = os.urandom(8).hex()  # tells a controller that its jobs are still here
        self._jobs: dict[int, ShellJob] = {}
        self._pod_uids: set[str] = set()
        self._streams = 0
        self._heard_at = self._busy_at = time.monotonic()
        self._ended = False
        self._changed = threading.Condition()

    def serve(self) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{self._folder}/socket")
            listener.listen()
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()
            with self._changed:
                while self._is_needed():
                    self._changed.wait(_CHECK_S)

    def _is_needed(self) -> bool:
        now = time.monotonic()
        # Another run waits for a lock whose holder has this mark, instead of being refused.
        mark = f"{self._folder}/silent-{os.getpid()}"
        if self._ended or not self._streams or now - self._heard_at > _SILENT_S:
            open(mark, "w").close()
        elif os.path.exists(mark):
            os.unlink(mark)
        if any(job.is_alive() for job in self._jobs.values()):
            self._busy_at = now
            return True
        return not self._ended and now - max(self._heard_at, self._busy_at) < GRACE_S

    def _accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._talk, args=[listener.accept()[0]], daemon=True).start()

    def _talk(self, connection: socket.socket) -> None:
        self._count_stream(1)
        try:
            with connection, connection.makefile("rb") as lines:
                for line in lines:
                    answer = self._answer(json.loads(line))
                    connection.sendall(json.dumps(answer).encode() + b"\n")
        except (OSError, ValueError):  # the stream was cut, perhaps within a line
            pass
        finally:
            self._count_stream(-1)

    def _count_stream(self, change: int) -> None:
        with self._changed:
            self._streams += change
            self._changed.notify()

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """Start a job unless it has been started, and wait a while for its result."""
        number = request.get("job", 0)
        with self._changed:
            self._heard_at = time.monotonic()
            self._ended |= request.get("end", False)
            for uid in request.get("pod_uids", []):
                self._record_pod(uid)
            if "command" in request and number not in self._jobs:
                self._jobs = {n: job for n, job in self._jobs.items() if job.is_alive()}
                self._jobs[number] = ShellJob(request, self._folder)
                self._jobs[number].start()
            job = self._jobs.get(number)
        if job is None:
            return {"instance": self._instance}
        job.join(POLL_S)
        return job.result

    def _record_pod(self, uid: str) -> None:
        if uid not in self._pod_uids:
            with open(f"{self._folder}/{POD_UIDS}", "a") as file:
                file.write(f"{uid}\n")
            self._pod_uids.add(uid)


def relay(source: str, name: str) -> None:
    """Copy between the standard streams and the server. Start that from `source` if need be."""
    folder = f"/run/{UNIT_PREFIX}{name}"
    if not os.path.isdir(folder):
        _start_unit(f"{UNIT_PREFIX}{name}", server_command(source, folder))
    relay_to(folder)


def server_command(source: str, folder: str) -> list[str]:
    # In base64, since systemd would expand each $ and %.
    encoded = base64.b64encode(f"{source}\nServer({folder!r}).serve()".encode()).decode()
    return [sys.executable, "-I", "-c", f"import base64;exec(base64.b64decode('{encoded}'))"]


def _start_unit(unit: str, command: list[str]) -> None:
    # As over SSH, a daemon that a command starts is left running.
    properties = [f"RuntimeDirectory={unit}", "RuntimeDirectoryMode=0700", "KillMode=process"]
    options = ["--quiet", "--collect", f"--unit={unit}", "--setenv=HOME=/root"]
    options += ["--description=nodetune session", *(f"--property={p}" for p in properties)]
    path = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    if subprocess.call(["systemd-run", *options, *command], stdin=subprocess.DEVNULL, env=path):
        sys.exit("the session's unit did not start")


def relay_to(folder: str) -> None:
    connection, deadline = socket.socket(socket.AF_UNIX), time.monotonic() + _START_S
    while error := connection.connect_ex(f"{folder}/socket"):
        if time.monotonic() > deadline:
            sys.exit(f"the session's unit does not answer: {os.strerror(error)}")
        time.sleep(0.05)

    def copy_then_exit(read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        with contextlib.suppress(OSError):
            while chunk := read(1 << 16):
                write(chunk)
        os._exit(0)

    def print_bytes(chunk: bytes) -> None:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()

    threading.Thread(target=copy_then_exit, args=[connection.recv, print_bytes]).start()
    copy_then_exit(sys.stdin.buffer.read1, connection.sendall)  # type: ignore[union-attr]
