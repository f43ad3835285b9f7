"""Packs nodetune's code for a node: whole as a zipapp, or one function inside a command."""

import base64
import json
import re
import shlex
import zlib
from functools import cache, lru_cache
from typing import Any

from nodetune.fleet import node_sources, packing
from nodetune.model.errors import NodetuneError
from nodetune.node import wire
from nodetune.node.function import Call, NodeFunction, R

NODE_PYTHON = packing.NODE_PYTHON
_ANSWER_MARK = "nodetune-answer:"
_MAX_ANSWER_MIB = 64
# Linux takes 128 KiB in one argument, and sudo and the login shell add to ours.
_LONGEST_COMMAND = 120_000

# Runs under whatever Python the node has, so it checks the version before it uses it.
_BOOTSTRAP = f"""\
import sys
if sys.version_info < (3, 9):
    sys.exit("Python %d.%d is too old; nodetune needs 3.9 or later" % sys.version_info[:2])
import base64, importlib, importlib.util, json, zlib
def unpack(text):
    return json.loads(zlib.decompress(base64.b64decode(text)))
sources, module, function, arguments = unpack(sys.argv.pop())
if sources is None:
    sources = unpack(sys.stdin.readline())
class Importer:
    def find_spec(self, name, path, target=None):
        if name in sources:
            return importlib.util.spec_from_loader(name, self, is_package=True)
    def create_module(self, spec):
        pass
    def exec_module(self, module):
        exec(compile(sources[module.__name__], module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Importer())
from nodetune.node.wire import dumps
from nodetune.model.errors import NodetuneError
if arguments is None:
    arguments = unpack(sys.stdin.read())
try:
    answer = dict(result=getattr(importlib.import_module(module), function).serve(arguments))
except NodetuneError as error:
    answer = dict(error=str(error))
print("{_ANSWER_MARK}" + base64.b64encode(zlib.compress(dumps(answer).encode())).decode())
sys.exit(answer.get("error"))
"""


@cache
def zipapp() -> bytes:
    """Return `nodetune-node`, which is built once for all hosts."""
    return packing.zipapp()


def command(call: Call[Any]) -> str:
    """Return a shell command that makes the call on a node where nothing is installed."""
    return _command(call.function, wire.dumps(call.arguments))


def command_and_stdin(call: Call[Any]) -> tuple[str, str]:
    """As `command`, with the arguments on standard input, where no other user can read them.

    Code that is too long for a command goes there too.
    """
    function, arguments = call.function, pack(call.arguments)
    if len(whole := _command(function, "null")) <= _LONGEST_COMMAND:
        return whole, arguments
    bare = _bootstrap([None, function.module, function.name, None])
    return bare, f"{_packed_sources(function.module)}\n{arguments}"


@lru_cache(maxsize=64)
def _command(function: NodeFunction[..., Any], arguments_json: str) -> str:
    """Build the command. It is cached, so that a fleet's hosts share one copy."""
    sources = node_sources.needed_by(function.module)
    return _bootstrap([sources, function.module, function.name, json.loads(arguments_json)])


def _bootstrap(payload: list[object]) -> str:
    return shlex.join([NODE_PYTHON, "-I", "-c", _BOOTSTRAP, pack(payload)])


@cache
def _packed_sources(module: str) -> str:
    return pack(node_sources.needed_by(module))


def pack(value: object) -> str:
    return base64.b64encode(zlib.compress(wire.dumps(value).encode())).decode()


def answer(function: NodeFunction[..., R], stdout: str, stderr: str = "") -> R:
    """Extract the function's result from a command's output, ignoring login banners."""
    # A login can leave the line unfinished, so the mark may stand anywhere in it.
    if packed := re.findall(f"{_ANSWER_MARK}([A-Za-z0-9+/=]+)", stdout):
        match _unpack(packed[-1]):
            case {"error": error}:
                raise NodetuneError(str(error))
            case {"result": result}:
                return function.read_result(result)
        raise NodetuneError(
            "its answer was cut short or damaged", hint="check the connection, and run again"
        )
    said = stderr.strip()[-1000:] or "it gave no answer"
    if f"{NODE_PYTHON}: " in said:
        raise NodetuneError(f"there is no {NODE_PYTHON}", hint="install Python 3.9 or later")
    if "Sorry, try again" in said:
        raise NodetuneError("sudo refused the password", hint='check "_sudo_password"')
    raise NodetuneError(said)


def _unpack(text: str) -> object:
    """The reverse of `pack`. Returns None for text that is not whole."""
    limit, stream = _MAX_ANSWER_MIB << 20, zlib.decompressobj()
    try:
        content = stream.decompress(base64.b64decode(text), limit + 1)
        if len(content) > limit:
            raise NodetuneError(f"its answer unpacks to over the limit of {_MAX_ANSWER_MIB} MiB")
        return json.loads(content) if stream.eof else None
    except (ValueError, zlib.error, RecursionError):
        return None
