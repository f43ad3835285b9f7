"""Runs the suite against hosts or an image, in a child pytest that gevent has not patched."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from nodetune.checking import messages
from nodetune.checking.calls import STOP_S, CheckCall, HostConnection, snapshot_call
from nodetune.checking.messages import CallReply, SuiteCrashed, SuiteFinished, SuiteJob
from nodetune.checking.results import HostChecks, Measurements
from nodetune.files.resources import shipped
from nodetune.fleet.interrupt import Interrupted
from nodetune.model.check_result import CheckResult
from nodetune.model.errors import InputError, NodetuneError, Unreachable
from nodetune.model.profile import Profile
from nodetune.node.function import R

if TYPE_CHECKING:
    from nodetune.fleet.remote import Remote

_Answer = Callable[[CheckCall[Any]], CallReply]
MOST_FORKS = 32
_EXIT_PATIENCE_S = 2
_COLLECTION_S = 60
_NO_TESTS_COLLECTED = 5  # pytest's exit status
_HOSTS = "--hosts=nodetune://node"
_GPU_ACCESS = ("-k", "pods_still_reach_their_gpus")
_forks = threading.BoundedSemaphore(MOST_FORKS)


class SiteChecks:
    """A site's folder of checks. It has its own pytest, so its hooks cannot affect our checks."""

    def __init__(self, folder: Path, options: Sequence[str]) -> None:
        """Collect the checks. Raises InputError where that fails or gives none."""
        if not folder.is_dir():
            raise InputError(f"there is no folder of checks {folder}")
        self.suite = partial(_suite, folder.resolve(), _HOSTS, "-q", *options)
        suite = self.suite()
        try:
            suite.run(SuiteJob(None))
        except NodetuneError as error:
            if suite.process.returncode == _NO_TESTS_COLLECTED:
                raise InputError(
                    f"{folder} holds no check for this run",
                    hint="name them test_* in files test_*.py; --quick and apply run no probes",
                ) from None
            raise InputError(f"cannot collect the checks in {folder}: {error}") from None


def verify(
    remote: "Remote",
    profile: Profile | None,
    options: Sequence[str] = (),
    site: SiteChecks | None = None,
    on_activity: Callable[[str], None] = lambda activity: None,
    on_check: Callable[[CheckResult], None] = lambda check: None,
    *,
    pending: Collection[str] = (),
    gpu_access: bool = False,
    under_cordon: Callable[[HostConnection, CheckCall[Any]], Any] | None = None,
) -> HostChecks:
    """Run the suite on a host, with these pytest options.

    `pending` names the knobs whose changes are known to wait. The checks that need one of them
    are left out. `gpu_access` adds the GPU access probe to options that leave it out.
    `under_cordon` makes a call that needs a cordon; without it, such a call fails.
    """

    def connection(asked: CheckCall[R]) -> R:
        if asked.needs_cordon and under_cordon:
            return cast(R, under_cordon(connection, asked))
        on_activity(asked.activity)
        return connection_to(remote)(asked)

    def answer(asked: CheckCall[Any]) -> CallReply:
        reply = replies.get(asked.call.function) or _reply(connection, asked)
        if asked.wrapper:  # a probe runs once, for our checks and the site's
            replies[asked.call.function] = reply
        return reply

    suite = _suite(shipped("verify"), _HOSTS, "--assert=plain", *options)
    # Made before the fork, so that a frozen host waits out its timeout without holding one.
    first = snapshot_call(profile)
    replies = {first.call.function: _reply(connection, first)}
    checks: list[CheckResult] = []

    def keep(check: CheckResult) -> None:
        checks.append(check)
        on_check(check)

    job = SuiteJob(remote.name, profile, remote.timeout_s, tuple(pending))
    with _forks:
        measurements = suite.run(job, answer, keep)
        examined = bool(measurements)
        if gpu_access and examined:
            _suite(shipped("verify"), _HOSTS, "--assert=plain", *_GPU_ACCESS).run(job, answer, keep)
        if site and examined:
            try:
                site.suite().run(job, answer, keep)
            except NodetuneError as error:
                keep(_failure("site_checks_ran_to_the_end", str(error)))
    return {"checks": checks, "measurements": measurements}


def connection_to(remote: "Remote") -> HostConnection:
    def connection(asked: CheckCall[R]) -> R:
        call = asked.call
        if not asked.wrapper:
            return remote.call(call.function, **call.arguments)
        takes_s = call.takes_s + STOP_S
        return asked.through_shell(lambda command: remote.run(command, takes_s=takes_s)[1:])

    return connection


def verify_image(root: Path, profile: Profile | None) -> HostChecks:
    checks: list[CheckResult] = []
    suite = _suite(shipped("verify"), f"--image-root={root}", "--assert=plain")
    suite.run(SuiteJob(str(root), profile, _COLLECTION_S), on_check=checks.append)
    return {"checks": checks, "measurements": {}}


def cordon_left(detail: str) -> CheckResult:
    """Return the failure of a host whose Node is still cordoned. No --allow-skip excuses it."""
    return _failure("probe_left_no_cordon", detail)


def failed(error: NodetuneError, finished: list[CheckResult]) -> HostChecks:
    """Return a host's failing result. After an interruption it keeps the finished checks."""
    check = _failure("node_can_be_examined", str(error))
    if isinstance(error, Interrupted):
        return {"checks": [check, *finished[1:]], "measurements": {}, "interrupted": True}
    return {"checks": [check], "measurements": {}}


def _failure(name: str, detail: str) -> CheckResult:
    return {"id": name, "scope": "node", "status": "fail", "detail": detail}


class _Suite:
    """A pytest process that has collected the suite, and forks for each host: see relay.py."""

    def __init__(self, folder: Path, options: Sequence[str]) -> None:
        command = [
            *(sys.executable, "-P", "-B", "-m", "pytest", str(folder), "-c", os.devnull),
            *("-p", "testinfra.plugin", "-p", "nodetune.checking.relay", "-p", "no:cacheprovider"),
            *("-p", "no:logging", "-p", "no:warnings", "-p", "no:faulthandler"),
            *("-p", "nodetune.pytest_plugin", f"--rootdir={folder}", f"--confcutdir={folder}"),
            *("--tb=short", "--color=no", "--capture=no", *options),
        ]
        # The user's own pytest settings and plugins are for their own tests, and PYTHONOPTIMIZE
        # would remove every assertion.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTEST_", "PYTHONOPTIMIZE"))
        }
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                env=environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
                start_new_session=True,  # Ctrl-C is for the controller
            )
        atexit.register(self._close)

    def run(
        self,
        job: SuiteJob,
        answer: _Answer | None = None,
        on_check: Callable[[CheckResult], None] = lambda check: None,
    ) -> Measurements:
        """Check a host in a fork, and return its measurements."""
        ours, theirs = socket.socketpair()
        ours.settimeout(_COLLECTION_S + 3 * job.timeout_s)  # for a check's setup, call and teardown
        result = None
        ended = contextlib.suppress(ConnectionError, TimeoutError)
        with ours, theirs, ended, ours.makefile("rwb") as channel:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            theirs.close()
            messages.send(channel, job)
            result = _serve(answer, channel, on_check)
        if result is None:
            # A process that exits closes its sockets a moment before it can be waited for.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_EXIT_PATIENCE_S)
            self._log.seek(0)
            said = self._log.read()[-2000:] if self.process.poll() is not None else ""
            raise NodetuneError(f"the suite did not finish: {said or 'its process hung or died'}")
        return result

    def _close(self) -> None:
        self._control.close()
        try:
            self.process.wait(_EXIT_PATIENCE_S)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
        self._log.close()


_suites: dict[tuple[Path, tuple[str, ...]], _Suite] = {}
_starting = threading.Lock()


def _suite(folder: Path, *options: str) -> _Suite:
    """Return the process for this folder and these options. One that has died is started anew."""
    key = (folder, options)
    with _starting:
        if key not in _suites or _suites[key].process.poll() is not None:
            _suites[key] = _Suite(folder, options)
        return _suites[key]


def _serve(
    answer: _Answer | None, channel: BufferedIOBase, on_check: Callable[[CheckResult], None]
) -> Measurements | None:
    """Answer a fork's calls and pass on its verdicts. Returns None if it ended early."""
    while True:
        match messages.receive(channel):
            case dict() as check:
                # A fleet's hosts share one copy of each text.
                shared = {sys.intern(key): sys.intern(text) for key, text in check.items()}
                on_check(cast(CheckResult, shared))
            case CheckCall() as asked if answer:
                messages.send(channel, answer(asked))
            case SuiteFinished(measurements):
                return measurements
            case SuiteCrashed(traceback):
                raise NodetuneError(f"the suite did not finish: {traceback}")
            case _:
                return None


def _reply(connection: HostConnection, asked: CheckCall[Any]) -> CallReply:
    try:
        return CallReply(connection(asked))
    except NodetuneError as error:
        return CallReply(error=str(error), unreachable=isinstance(error, Unreachable))
