"""Keeps what compile() makes of each module's source. Every Python on the lab node imports this.

nodetune reaches a node as source, so each call and each service compiles it anew. That takes a
real CPU a fraction of a second, and an emulated one most of its time.
"""

import _imp
import builtins
import marshal
import os

# Importing `typing` would slow every start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

FOLDER = "/var/cache/lab-bytecode"
_compile = builtins.compile


def compile_once(source: "Any", filename: str, mode: str, *more: "Any", **options: "Any") -> "Any":
    is_a_module = mode == "exec" and not more and options.keys() <= {"dont_inherit"}
    if not (is_a_module and isinstance(source, (str, bytes))):
        return _compile(source, filename, mode, *more, **options)
    content = source.encode() if isinstance(source, str) else source
    path = f"{FOLDER}/{_imp.source_hash(0, content).hex()}"
    try:
        with open(path, "rb") as kept:
            code = marshal.loads(kept.read())
    except (OSError, EOFError, ValueError):  # it is new, or a power cut has emptied it
        code = _compile(source, filename, mode, dont_inherit=True)
        _keep(code, path)
    _imp._fix_co_filename(code, str(filename))  # type: ignore[attr-defined]
    return code


def _keep(code: "CodeType", path: str) -> None:
    partial = f"{path}.{os.getpid()}"
    try:
        with open(partial, "wb") as file:
            marshal.dump(code, file)
        os.rename(partial, path)
    except OSError:  # a sandboxed service may only read the folder
        return
