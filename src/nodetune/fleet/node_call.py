"""Calls nodetune's functions on a host from inside a pyinfra deploy."""

from collections.abc import Iterable
from typing import Any

from pyinfra.api import FactBase, Host, State, StringCommand
from pyinfra.api.arguments import ConnectorArguments

from nodetune.fleet import bundle
from nodetune.fleet.remote import execute_arguments
from nodetune.fleet.ssh import passwords
from nodetune.model.changes import Change


def call(host: Host, target: str, arguments: dict[str, Any]) -> Any:
    """Return the result of `module:function`, or None where pyinfra has failed the host.

    The function's own error raises NodetuneError, and fails no host.
    """
    with passwords.on_stdin(host):
        return host.get_fact(NodeCall, target=target, arguments=arguments)


class NodeCall(FactBase[Any]):
    def command(self, target: str, arguments: dict[str, Any]) -> str:
        return f"{bundle.command(target, arguments)} 2>&1 || true"

    def process(self, output: Iterable[str]) -> Any:
        text = "\n".join(output)
        return bundle.answer(text, text)


class Execute(StringCommand):
    """Sends changes to the executor."""

    def __init__(self, executor: str, changes: list[Change]) -> None:
        arguments = bundle.pack(execute_arguments(changes))
        super().__init__(bundle.command(executor, None), _stdin=arguments, _get_pty=False)
        self._changes = changes
        self.succeeded = False
        self.held: list[Change] = []  # the changes that would have disturbed a pod

    def execute(self, state: State, host: Host, connector_arguments: ConnectorArguments) -> Any:
        with passwords.on_stdin(host):
            self.succeeded, output = super().execute(state, host, connector_arguments)
        if self.succeeded and (result := bundle.answer(output.stdout)):
            self.held = [self._changes[index] for index in result["held"]]
        return self.succeeded, output
