"""testinfra's backend for `--hosts=@kubernetes/NODE` and `--hosts=@kubernetes/LABEL=VALUE`."""

from typing import Any
from urllib.parse import unquote

import pytest
from testinfra.backend.base import BaseBackend, CommandResult
from testinfra.host import Host

from nodetune.fleet.connectors import host_list
from nodetune.fleet.connectors.node_pod import NodePod, node_names
from nodetune.fleet.connectors.session import Session
from nodetune.model.errors import NodetuneError

_sessions: list[Session] = []


class Backend(BaseBackend):  # type: ignore[misc]
    NAME = "kubernetes"

    def __init__(self, name: str, namespace: str | None = None, **options: Any) -> None:
        # Commands run as root already.
        super().__init__(name, **{**options, "sudo": bool(options.get("sudo_user"))})
        self._session = Session(NodePod(name, namespace=namespace))
        _sessions.append(self._session)

    @classmethod
    def get_hosts(cls, host: str | None, **options: Any) -> list[str]:
        return node_names(unquote(host or ""))

    def run(self, command: str, *args: str, **options: Any) -> CommandResult:
        line = self.get_command(command, *args)
        self._session.open()
        done = self._session.run(line)
        return self.result(done.status, line.encode(), done.stdout, done.stderr)


def close_all() -> list[NodetuneError]:
    """End every session. Return an error for each whose pod may remain."""
    errors = []
    while _sessions:
        try:
            _sessions.pop().close()
        except NodetuneError as error:
            errors.append(error)
    return errors


def require_a_host(items: list[pytest.Item]) -> None:
    """Fail where the selectors left a test with no host, which pytest would only skip."""
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if host_list.unmatched and not isinstance(given.get("_testinfra_host"), Host | None):
            raise pytest.UsageError(host_list.describe_unmatched())
