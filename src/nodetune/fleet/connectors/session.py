"""Runs commands on a node through `node.session`, exactly once, however often the stream is cut."""

import atexit
import base64
import contextlib
import json
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import tenacity

from nodetune.files.resources import PACKAGE
from nodetune.fleet.packing import NODE_PYTHON
from nodetune.kube import retry
from nodetune.model.errors import NodetuneError, Unreachable
from nodetune.node.session import GRACE_S, MOST_MIB, POLL_S

Returned = TypeVar("Returned")
# The first line of standard input is the program.
_BOOTSTRAP = "import json, sys; exec(json.loads(sys.stdin.buffer.readline()))"
# Leaves a privileged container that shares the host's process ids, with the host's own nsenter.
RELAY = [
    *("chroot", "/proc/1/root", "/usr/bin/nsenter", "--target=1", "--mount", "--uts", "--ipc"),
    *("--net", "--", NODE_PYTHON, "-I", "-c", _BOOTSTRAP),
]
_ANSWER_S = 60
CONNECT_S = 300
# A node takes minutes to find that its kubelet stays down, and to undo the change.
_RECONNECT_S = 600
# How often a suspended session is visited, so that the node's side does not end.
_SUSPENDED_S = GRACE_S / 3


class Stream(Protocol):
    """A relay's standard input and output. Both raise OSError once it is cut."""

    def send(self, content: bytes) -> None: ...
    def receive(self, timeout_s: float) -> bytes: ...
    def close(self) -> None: ...


class Route(Protocol):
    """A way to start relays on one node."""

    pod_uids: list[str]  # of the run's own pods on the node, up to that of the last relay

    def open(self, session: str) -> Stream:
        """Start a relay. Raise OSError where a later try may work, and else NodetuneError."""

    def close(self) -> None:
        """Remove whatever `open` has made, or raise a NodetuneError that names it."""


class Completed(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes


class Session:
    def __init__(self, route: Route) -> None:
        self._route = route
        self._name = secrets.token_hex(6)
        self._stream: Stream | None = None
        self._instance = ""  # of the server that we last reached
        self._jobs = 0
        self._turn = threading.RLock()
        self._closed = threading.Event()
        self._suspended_at: float | None = None
        self.obstacle = ""  # why there is no stream

    def open(self) -> None:
        """Reach the node, unless that has been done."""
        with self._turn:
            first = not self._instance
            if first:
                atexit.register(self._close_at_exit)
            self._suspended_at = None
            self._for_up_to(CONNECT_S, self._attach)
            if first:
                threading.Thread(target=self._keep_alive, daemon=True).start()

    def run(self, command: str, stdin: bytes = b"", timeout_s: float | None = None) -> Completed:
        """Run a shell command as root. One that outlasts `timeout_s` raises TimeoutError."""
        if len(stdin) > MOST_MIB << 20:
            raise NodetuneError(f"the command's input is over the limit of {MOST_MIB} MiB")
        encoded = base64.b64encode(stdin).decode()
        with self._turn:
            self._suspended_at = None
            answer = self._result({"command": command, "stdin": encoded, "timeout_s": timeout_s})
        if "timed_out" in answer:
            raise TimeoutError(f"the command did not finish within {timeout_s} s")
        if "error" in answer:
            raise NodetuneError(answer["error"])
        output = (base64.b64decode(answer[name]) for name in ("stdout", "stderr"))
        return Completed(answer["status"], *output)

    def drop(self) -> None:
        """Cut the stream. The node's side waits for the next one."""
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    def suspend(self) -> None:
        """Keep the session and its pod, but no open stream, until the next command."""
        with self._turn:
            self._suspended_at = time.monotonic()
            self.drop()

    def close(self) -> None:
        """End the session, once any running command has finished. It cannot be opened again.

        Raises NodetuneError where the route leaves something behind.
        """
        atexit.unregister(self._close_at_exit)
        self._closed.set()
        try:
            # The keep-alive can be waiting on a stream that has gone silent.
            if self._turn.acquire(timeout=POLL_S):
                try:
                    with contextlib.suppress(OSError):
                        self._ask({"end": True}, POLL_S)
                finally:
                    self._turn.release()
            self.drop()
        finally:
            self._route.close()

    def _close_at_exit(self) -> None:
        try:
            self.close()
        except NodetuneError as error:
            print(f"Error: {error}", file=sys.stderr)

    def _result(self, job: dict[str, Any]) -> dict[str, Any]:
        self._jobs += 1
        self._for_up_to(_RECONNECT_S, self._confirm_stream)
        instance, request = self._instance, job
        while True:
            # Only an answer starts the time again: a proxy can cut each stream at its command.
            answer = self._for_up_to(_RECONNECT_S, partial(self._ask_about_job, instance, request))
            if "running" not in answer:
                return answer
            request = {}

    def _confirm_stream(self) -> None:
        """A stream that was cut while idle must not make a command seem lost."""
        if self._stream:
            self._ask({})
        self._attach()

    def _ask_about_job(self, instance: str, request: dict[str, Any]) -> dict[str, Any]:
        """This is safe to repeat, since the server starts each job's number only once."""
        self._attach()
        if self._instance != instance:
            raise Unreachable("the node restarted or gave up during a command")
        return self._ask({"job": self._jobs, **request})

    def _attach(self) -> None:
        if self._stream:
            return
        with self._dropping_on_failure():
            self._stream = self._route.open(self._name)
            self._stream.send(json.dumps(self._relay_program()).encode() + b"\n")
            greeting = self._ask({"pod_uids": self._route.pod_uids})
            self._instance, self.obstacle = greeting["instance"], ""

    def _for_up_to(self, seconds: float, step: Callable[[], Returned]) -> Returned:
        """Repeat a step while it finds no way to the node, and in the end raise Unreachable."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OSError),
            wait=retry.BACKOFF,
            stop=tenacity.stop_after_delay(seconds),
            after=self._note_obstacle,
            reraise=True,
        )
        try:
            return retrying(step)
        except OSError as error:
            raise Unreachable(f"no way to the node: {error}") from None

    def _note_obstacle(self, state: tenacity.RetryCallState) -> None:
        assert state.outcome
        self.obstacle = str(state.outcome.exception())

    def _relay_program(self) -> str:
        source = (PACKAGE / "node/session.py").read_text(encoding="utf-8")
        return f"source = {source!r}; exec(source); relay(source, {self._name!r})"

    def _ask(self, request: dict[str, Any], timeout_s: float = _ANSWER_S) -> dict[str, Any]:
        if (stream := self._stream) is None:
            raise ConnectionError("there is no stream")
        with self._dropping_on_failure():
            stream.send(json.dumps(request).encode() + b"\n")
            line = bytearray()
            while not line.endswith(b"\n"):
                line += stream.receive(timeout_s)
                if len(line) > 2 * MOST_MIB << 20:
                    raise NodetuneError(f"its answer is over the limit of {2 * MOST_MIB} MiB")
            try:
                return dict(json.loads(line))
            except (ValueError, TypeError):
                raise ConnectionError(f"its answer is damaged: {bytes(line[:80])!r}") from None

    @contextlib.contextmanager
    def _dropping_on_failure(self) -> Iterator[None]:
        """After any interruption, the next answer on the stream could be to the wrong request."""
        try:
            yield
        except BaseException:
            self.drop()
            raise

    def _keep_alive(self) -> None:
        """Keep the node's lock while the run waits for something else, such as a drain."""
        while not self._closed.wait(POLL_S):
            with self._turn, contextlib.suppress(OSError, NodetuneError):
                if self._closed.is_set():
                    return
                if self._suspended_at is None:
                    self._for_up_to(0, self._attach)
                    self._ask({})
                elif time.monotonic() - self._suspended_at > _SUSPENDED_S:
                    self._for_up_to(0, self._attach)
                    self.suspend()
