"""Packs nodetune's code for a node: whole as a zipapp, or one function inside a command."""

import ast
import base64
import io
import json
import re
import shlex
import zipfile
import zlib
from functools import cache, lru_cache
from typing import Any

from nodetune.files.resources import PACKAGE
from nodetune.fleet import packing
from nodetune.model.errors import NodetuneError
from nodetune.node import wire
from nodetune.node.function import Call, NodeFunction, R

NODE_PYTHON = packing.NODE_PYTHON
_ANSWER_MARK = "nodetune-answer:"
_MAX_ANSWER_MIB = 64
# Linux takes 128 KiB in one argument, and sudo and the login shell add to ours.
_LONGEST_COMMAND = 120_000
_TYPING_ONLY = r"(?m)^if TYPE_CHECKING:\n(?: .*\n|\n)+"
_UNUSED_NVML = re.compile(
    "nvml.*(Set|Vgpu|Unit|Instance|Nv[Ll]ink(?!State|RemoteDevice)|ConfCompute|System|Fan|Account)"
)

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
    """Return the wheel's zipapp, or in a checkout build one from the sources."""
    built = PACKAGE / packing.IN_WHEEL
    return built.read_bytes() if built.is_file() else packing.zipapp(packing.checkout_libraries())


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
    sources = _sources(function.module)
    return _bootstrap([sources, function.module, function.name, json.loads(arguments_json)])


def _bootstrap(payload: list[object]) -> str:
    return shlex.join([NODE_PYTHON, "-I", "-c", _BOOTSTRAP, pack(payload)])


@cache
def _packed_sources(module: str) -> str:
    return pack(_sources(module))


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


@cache
def _sources(module: str) -> dict[str, str]:
    """Return the sources of a module, of the nodetune modules it imports, and pynvml if used."""
    sources: dict[str, str] = {}
    queue = [module]
    for name in queue:
        stem = PACKAGE.parent.joinpath(*name.split("."))
        path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        if name in sources or not name.startswith("nodetune") or not path.is_file():
            continue
        text = path.read_text(encoding="utf-8")
        sources[name] = re.sub(_TYPING_ONLY, lambda block: "\n" * block[0].count("\n"), text)
        queue.append(name.rpartition(".")[0])
        nodes = list(ast.walk(ast.parse(sources[name])))
        sources[name] = _without_prose(sources[name], nodes)
        for statement in nodes:
            if isinstance(statement, ast.ImportFrom) and statement.module:
                queue += [
                    statement.module,
                    *(f"{statement.module}.{a.name}" for a in statement.names),
                ]
            elif isinstance(statement, ast.Import) and statement.names[0].name == "pynvml":
                sources["pynvml"] = _short_pynvml()
    return sources


def _without_prose(source: str, nodes: list[ast.AST]) -> str:
    """Empty docstrings and lines of comment, to keep the command short. Line numbers stay."""
    in_strings = {
        number
        for node in nodes
        if isinstance(node, ast.Constant | ast.JoinedStr)
        for number in range(node.lineno, node.end_lineno or node.lineno)
    }
    lines = [
        "" if line.lstrip().startswith("#") and number not in in_strings else line
        for number, line in enumerate(source.split("\n"))
    ]
    for node in nodes:
        if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str):
            first, end = node.lineno - 1, node.end_lineno or node.lineno
            lines[first:end] = [" " * node.col_offset + '""', *[""] * (end - first - 1)]
    return "\n".join(lines)


@cache
def _short_pynvml() -> str:
    """Return pynvml without its comments and unused calls, or the command would be too long."""
    tree = ast.parse(zipfile.ZipFile(io.BytesIO(zipapp())).read("pynvml.py"))
    functions = {s.name: s for s in tree.body if isinstance(s, ast.FunctionDef)}
    called = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for name in filter(_UNUSED_NVML.match, functions.keys() - called):
        tree.body.remove(functions[name])
    return ast.unparse(tree)
