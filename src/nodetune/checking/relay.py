"""The pytest plugin behind `nodetune verify`: a fork server, and a relay to the controller.

Starting pytest and collecting the suite costs over a second, so it is done once, and each host is
judged in a fork of that process. The controller makes the fork's calls to the host, since
testinfra's own backends know nothing of a pyinfra inventory's users, keys and sudo passwords.
"""

import contextlib
import gc
import inspect
import os
import re
import signal
import socket
import time
import traceback
from collections import Counter
from collections.abc import Collection, Generator
from dataclasses import dataclass
from io import BufferedIOBase
from typing import Any, NoReturn, cast

import pytest
import testinfra.backend
from testinfra.backend.base import BaseBackend, CommandResult

from nodetune.checking import messages
from nodetune.checking.already_failed import AlreadyFailed
from nodetune.checking.calls import CheckCall
from nodetune.checking.context import VerifyContext
from nodetune.checking.messages import CallReply, SuiteCrashed, SuiteFinished, SuiteJob
from nodetune.checking.results import Measurements
from nodetune.files.resources import shipped
from nodetune.model.check_result import CheckResult, CheckStatus
from nodetune.model.errors import NodetuneError, Unreachable
from nodetune.model.profile import Profile
from nodetune.node.function import R
from nodetune.node.probes import shell
from nodetune.profiles import loading

_LONGEST_DETAIL = 2000
testinfra.backend.BACKENDS["nodetune"] = f"{__name__}.RelayBackend"


@dataclass
class _Judgement:
    """The verdict on a check, so far."""

    status: CheckStatus | None = None
    detail: str = "it gave no verdict"
    is_repeated: bool = False  # it failed for a cause that has been reported


_JUDGEMENT = pytest.StashKey[_Judgement]()
_ids: dict[pytest.Item, str] = {}
# In a fork: its connection to the controller, and what that asked for.
_channel: BufferedIOBase
_job = SuiteJob("node")


class RelayBackend(BaseBackend):  # type: ignore[misc]
    NAME = "nodetune"

    def get_hostname(self) -> str:
        return str(_job.host)

    def run(self, command: str, *args: str, **kwargs: Any) -> CommandResult:
        line, left_s = self.get_command(command, *args), signal.getitimer(signal.ITIMER_REAL)[0]
        left_s, started = left_s or _job.timeout_s, time.monotonic()
        try:
            status, *output = self.relay(CheckCall(shell.run.bind(line, left_s)))
        finally:
            left_s -= time.monotonic() - started
            signal.setitimer(signal.ITIMER_REAL, max(left_s, 0))
            if left_s <= 0:
                _time_out(f", while running `{line}`")
        return self.result(status, line.encode(), *(text.encode("latin-1") for text in output))

    def relay(self, asked: CheckCall[R]) -> R:
        left_s, _ = signal.setitimer(signal.ITIMER_REAL, 0)  # the controller times the host
        messages.send(_channel, asked)
        reply: CallReply = _receive()
        signal.setitimer(signal.ITIMER_REAL, left_s)
        if reply.error is not None:
            raise (Unreachable if reply.unreachable else NodetuneError)(reply.error)
        return cast(R, reply.result)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Give each check its id. Where two have one name, a site's gets its file's name too."""
    for item in items:
        name = re.sub(r"\[nodetune://node\]|nodetune://node-|-nodetune://node", "", item.name)
        _ids[item] = name.removeprefix("test_")
    uses = Counter(_ids.values())
    if config.rootpath != shipped("verify"):
        for path in shipped("verify").glob("test_*.py"):
            uses.update(re.findall(r"(?m)^def test_(\w+)", path.read_text(encoding="utf-8")))
    for item, name in _ids.items():
        _ids[item] = name if uses[name] == 1 else item.nodeid.removesuffix(item.name) + name


def _must_wait(item: pytest.Item, pending: Collection[str]) -> bool:
    """Return whether a check cannot be judged while these knobs have pending changes."""
    if markers := list(item.iter_markers("needs_applied")):
        return any(knob in pending for marker in markers for knob in marker.args)
    # A site's check that asks for the plan may hold the node against any part of it.
    return bool(pending) and "tuned_node" in getattr(item, "fixturenames", ())


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool | None:
    """Fork for each connection that arrives on standard input, until that closes."""
    if session.testsfailed or not session.items:
        return None  # pytest says why, and exits
    loading.name_of(Profile())  # reads the shipped profiles once, for every fork
    gc.freeze()  # or each fork's collector would copy every page
    with socket.socket(fileno=0) as control:
        control.setblocking(True)  # gevent made it otherwise
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as connection:
                if os.fork() == 0:
                    control.close()
                    _judge_and_exit(session, connection)
            _reap(os.WNOHANG)
    _reap(0)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    signal.setitimer(signal.ITIMER_REAL, _job.timeout_s)
    # Python handles no signal inside a C function, so this one ends a fork that spins there.
    signal.setitimer(signal.ITIMER_PROF, 2 * _job.timeout_s)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Keep the first failure of a check's setup, call and teardown, or else its verdict."""
    report = yield
    judgement = item.stash[_JUDGEMENT]
    has_failed = judgement.status == "fail" and not judgement.is_repeated
    if not has_failed and (report.when == "call" or not report.passed):
        said = report.longrepr or dict(item.user_properties).get("detail", "")
        detail = _describe(call.excinfo.value) if call.excinfo else str(said)
        judgement.status = "pass" if report.passed else "skip" if report.skipped else "fail"
        judgement.detail = " ".join(detail.split())[:_LONGEST_DETAIL]
        judgement.is_repeated = bool(call.excinfo and call.excinfo.errisinstance(AlreadyFailed))
    return report


def _describe(error: BaseException) -> str:
    if isinstance(error, pytest.FixtureLookupError):
        return f"there is no fixture {error.argname}"
    expected = (AssertionError, NodetuneError, pytest.fail.Exception, pytest.skip.Exception)
    prefix = "" if isinstance(error, expected) else f"unexpected {type(error).__name__}: "
    # pytest traces each value in an assertion back to its fixture. Two levels are enough.
    return prefix + re.sub(r"\n \+ {5,}(where|and) .*", "", str(error))


def _time_out(doing: str = "") -> NoReturn:
    pytest.fail(f"it did not finish within {_job.timeout_s:g} s{doing}", pytrace=False)


def _judge_and_exit(session: pytest.Session, connection: socket.socket) -> NoReturn:
    global _channel, _job
    try:
        connection.setblocking(True)
        _channel = connection.makefile("rwb")
        _job = _receive()
        _judge(session)
    except Exception:
        messages.send(_channel, SuiteCrashed(traceback.format_exc(limit=-1)))
    finally:
        os._exit(0)


def _judge(session: pytest.Session) -> None:
    config: Any = session.config
    config.nodetune_profile = _job.profile
    config.pluginmanager.unregister(name="terminalreporter")
    signal.signal(signal.SIGALRM, lambda *_: _time_out())
    pending = config.nodetune_pending = _job.pending
    items = session.items if _job.host else []
    items = [item for item in items if not _must_wait(item, pending)]
    for item, following in zip(items, [*items[1:], None], strict=False):
        judgement = item.stash[_JUDGEMENT] = _Judgement()
        config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        if not judgement.is_repeated:
            messages.send(_channel, _check(item, judgement))
    measurements: Measurements = {}
    context: VerifyContext
    for context in filter(None, config.nodetune_contexts.values()):
        measurements |= context.measurements
    messages.send(_channel, SuiteFinished(measurements))


def _check(item: Any, judgement: _Judgement) -> CheckResult:
    """A check's docstring says what a pass proves, and after `Fix:` what to do about a failure."""
    proves, _, fix = " ".join((inspect.getdoc(item.obj) or "").split()).partition("Fix: ")
    return {
        "id": _ids[item],
        "scope": "workload" if item.get_closest_marker("workload") else "node",
        "status": judgement.status or "fail",
        "detail": judgement.detail,
        "proves": proves.strip(),
        "fix": fix,
    }


def _reap(flags: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, flags)[0]:
            pass


def _receive() -> Any:
    message = messages.receive(_channel)
    if message is None:
        os._exit(0)  # the controller has given up on this host
    return message
