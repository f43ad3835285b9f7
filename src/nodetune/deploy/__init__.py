"""Code shared by the commands and the operations. Also exports `tune`, `rollback` and `bake`."""

import importlib
from typing import Any

__all__ = ["bake", "rollback", "tune"]


def __getattr__(name: str) -> Any:
    # Late, because gevent must patch the process before pyinfra is imported.
    if name in __all__:
        return getattr(importlib.import_module("nodetune.operations"), name)
    raise AttributeError(name)
