"""The pytest plugin through which `nodetune verify` lends the suite its connection to a host.

testinfra's own backends know nothing of a pyinfra inventory's users, keys and sudo passwords.
"""

import json
import os
import socket
from collections.abc import Generator
from functools import cache
from typing import IO, Any

import pytest
import testinfra.backend
from testinfra.backend.base import BaseBackend, CommandResult

from nodetune.errors import NodetuneError

DESCRIPTOR = "NODETUNE_RELAY_FD"
testinfra.backend.BACKENDS["nodetune"] = f"{__name__}.RelayBackend"


@cache
def _channel() -> IO[str]:
    channel = socket.socket(fileno=int(os.environ[DESCRIPTOR]))
    channel.setblocking(True)  # gevent made it otherwise
    return channel.makefile("rw")


def _send(**message: Any) -> None:
    print(json.dumps(message), file=_channel(), flush=True)


class RelayBackend(BaseBackend):  # type: ignore[misc]
    NAME = "nodetune"

    def run(self, command: str, *args: str, **kwargs: Any) -> CommandResult:
        command = self.get_command(command, *args)
        _send(run=command)
        reply = json.loads(_channel().readline())
        if "error" in reply:
            raise NodetuneError(reply["error"])
        return self.result(
            int(not reply["succeeded"]), command.encode(), reply["stdout"], reply["stderr"]
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call" or not report.passed:
        recorded = dict(item.user_properties)
        # An assertion's message comes first, and pytest's account of the expression after it.
        said = (
            str(call.excinfo.value).partition("\n")[0]
            if call.excinfo
            else recorded.get("detail", "")
        )
        check = {
            "id": item.name.partition("[")[0].removeprefix("test_"),
            "scope": "workload" if item.get_closest_marker("workload") else "node",
            "status": "pass" if report.passed else "skip" if report.skipped else "fail",
            "detail": said,
        }
        _send(check=check)
    return report


def pytest_sessionfinish(session: pytest.Session) -> None:
    for examination in getattr(session.config, "nodetune_examinations", {}).values():
        if not isinstance(examination, Exception):
            _send(measurements=examination.measurements)
