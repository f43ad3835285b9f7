"""Calls nodetune's functions on a host from inside a pyinfra deploy."""

from collections.abc import Iterable
from typing import Any, Generic

from pyinfra.api import FactBase, Host, State, StringCommand
from pyinfra.api.arguments import ConnectorArguments

from nodetune.fleet import bundle
from nodetune.fleet.ssh import passwords
from nodetune.model.errors import NodetuneError
from nodetune.node.function import Call, NodeFunction, P, R


def read(host: Host, function: NodeFunction[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call a function that changes nothing, now, as a fact.

    The function's own error raises NodetuneError, and fails no host.
    """
    command = bundle.command(function.bind(*args, **kwargs))
    with passwords.on_stdin(host):
        output = host.get_fact(NodeCall, command=command)
    if output is None:  # pyinfra has failed the host, and logged why
        raise NodetuneError("the host could not be read")
    return bundle.answer(function, output, output)


class NodeCall(FactBase[str | None]):
    def command(self, command: str) -> str:
        return f"{command} 2>&1 || true"

    def process(self, output: Iterable[str]) -> str:
        return "\n".join(output)


class CallCommand(StringCommand, Generic[R]):
    """A call for an operation to yield. Its arguments go on standard input, and into no log."""

    def __init__(self, call: Call[R]) -> None:
        command, stdin = bundle.command_and_stdin(call)
        super().__init__(command, _stdin=stdin, _get_pty=False)
        self._function = call.function
        self.result: R | None = None  # None until it has run and succeeded

    def execute(self, state: State, host: Host, connector_arguments: ConnectorArguments) -> Any:
        with passwords.on_stdin(host):
            succeeded, output = super().execute(state, host, connector_arguments)
        if succeeded:
            self.result = bundle.answer(self._function, output.stdout)
        return succeeded, output
