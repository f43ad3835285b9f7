"""Marks the functions that the controller calls on a node.

    @node_function()
    def snapshot(reads: Reads) -> Snapshot: ...

    remote.call(snapshot, reads)  # on the controller; returns a Snapshot

`fleet.bundle` sends the function's code along with the call, so nothing need be installed.
The function's annotations say how its arguments and its result are rebuilt: see `wire`.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any, Generic, TypeVar

from nodetune.model.errors import NodetuneError
from nodetune.node import wire

if sys.version_info >= (3, 10):
    from typing import ParamSpec
else:
    from typing import TypeVar as ParamSpec

P = ParamSpec("P")
R = TypeVar("R")


class NodeFunction(Generic[P, R]):
    """A function that can be called on a node. Called directly, it runs in this process."""

    def __init__(self, function: Callable[P, R], takes_s: float | Callable[..., float]) -> None:
        update_wrapper(self, function)
        self._function = function
        self._signature = inspect.signature(function)
        self._takes_s = takes_s
        self.module = function.__module__
        self.name = function.__name__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        """It is pickled by its name, as a plain function is."""
        return self.name

    def bind(self, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Return a call with these arguments, to be made later."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return Call(self, dict(bound.arguments))

    def takes_s(self, arguments: dict[str, Any]) -> float:
        return self._takes_s(**arguments) if callable(self._takes_s) else self._takes_s

    def serve(self, arguments: dict[str, Any]) -> R:
        """On the node: run the function with arguments that were read from JSON."""
        function: Callable[..., R] = self._function
        hints = wire.hints_of(function)
        return function(**{name: wire.decode(hints[name], arguments[name]) for name in arguments})

    def read_result(self, data: object) -> R:
        """On the controller: rebuild the result from JSON. A node can answer anything."""
        try:
            result: R = wire.decode(wire.hints_of(self._function)["return"], data)
        except wire.Malformed as error:
            raise NodetuneError(f"its answer to `{self.name}` is malformed: {error}") from None
        return result


@dataclass(frozen=True)
class Call(Generic[R]):
    """A node function with its arguments. `NodeFunction.bind` makes one."""

    function: NodeFunction[..., R]
    arguments: dict[str, Any]

    @property
    def takes_s(self) -> float:
        """How long it may take by design. The caller's timeout is added to this."""
        return self.function.takes_s(self.arguments)


def node_function(
    *, takes_s: float | Callable[..., float] = 0
) -> Callable[[Callable[P, R]], NodeFunction[P, R]]:
    """Mark a function at the top level of its module.

    `takes_s` is how long it may take by design: seconds, or a function that is given all the
    call's arguments by keyword.
    """
    return lambda function: NodeFunction(function, takes_s)
