"""Gathers the source code that a module needs on a node, as short as it can be made.

Every process that calls a node pays for this, so our own sources are scanned and not parsed.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from nodetune.files.resources import PACKAGE
from nodetune.fleet import packing

_TYPING_ONLY = re.compile(r"(?m)^if TYPE_CHECKING:\n(?: .*\n|\n)+")
# Strings are matched too, so that a `#` or a quote inside one is passed over.
_STRING_OR_COMMENT = re.compile(
    r"""(?s)\#[^\n]*|"{3}(?:[^\\]|\\.)*?"{3}|'{3}(?:[^\\]|\\.)*?'{3}"""
    r"""|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
)
_IMPORT = re.compile(r"from (nodetune[\w.]*) import (\([^)]*\)|.*)")
_IMPORTS_PYNVML = re.compile(r"(?m)^ *import pynvml\b")


@cache
def needed_by(module: str) -> dict[str, str]:
    """Return the sources of a module, of the nodetune modules it imports, and pynvml if used."""
    sources: dict[str, str] = {}
    queue = [module]
    for name in queue:
        if name in sources or (source := _source_of(name)) is None:
            continue
        sources[name] = source
        queue += [name.rpartition(".")[0] or name, *_imported_by(source)]
    if users := [source for source in sources.values() if _IMPORTS_PYNVML.search(source)]:
        sources["pynvml"] = _pynvml_for(frozenset(re.findall(r"\w+", "\n".join(users))))
    return sources


def without_prose(source: str) -> str:
    """Empty the docstrings and drop the comments. Line numbers stay, for tracebacks."""

    def shortened(found: re.Match[str]) -> str:
        if found[0].startswith("#"):
            return ""
        if found[0].startswith('"""') and _starts_a_body(source, found.start()):
            return '""' + _line_ends(found)
        return found[0]

    return _STRING_OR_COMMENT.sub(shortened, source)


def _starts_a_body(source: str, position: int) -> bool:
    line_start = source.rfind("\n", 0, position) + 1
    is_first_on_its_line = not source[line_start:position].strip()
    return position == 0 or (is_first_on_its_line and source.endswith(":\n", 0, line_start))


def _line_ends(found: re.Match[str]) -> str:
    return "\n" * found[0].count("\n")


@cache
def _source_of(name: str) -> str | None:
    """Return None where the name is that of no module, but of something in one."""
    stem = Path(PACKAGE.parent, *name.split("."))
    path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    if not path.is_file():
        return None
    return without_prose(_TYPING_ONLY.sub(_line_ends, path.read_text(encoding="utf-8")))


def _imported_by(source: str) -> Iterator[str]:
    for module, names in _IMPORT.findall(source):
        yield module
        for name in re.findall(r"(\w+)(?: as \w+)?", names):
            # Where case is ignored, as on macOS, a class would be taken for its module.
            if name.islower():
                yield f"{module}.{name}"


@cache
def _pynvml_for(words: frozenset[str]) -> str:
    """Return what code with these words needs of pynvml. All of it would not fit a command."""
    statements = ast.parse(packing.library_source("pynvml.py")).body
    defining: dict[str, list[ast.stmt]] = {}
    for statement in statements:
        for name in _names_defined(statement) or [""]:
            defining.setdefault(name, []).append(statement)
    # We name a getter by its end. pynvml makes a class of each error that it finds in itself.
    wanted = ["", *words, *(f"nvmlDeviceGet{word}" for word in words)]
    wanted += [name for name in defining if name.startswith("NVML_ERROR_")]
    kept = set()
    for name in wanted:
        for statement in defining.pop(name, []):
            kept.add(statement)
            wanted += [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]
    return "\n".join(ast.unparse(statement) for statement in statements if statement in kept)


def _names_defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [target.id for target in targets if isinstance(target, ast.Name)]
