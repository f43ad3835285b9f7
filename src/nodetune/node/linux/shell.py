"""Finds a program's command behind a launcher such as `env`, or in a plain shell script.

Only assignments, quoting and variables are followed. Conditions are not, and nothing is run.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping

_SHELLS = ("sh", "bash", "dash")
_LAUNCHERS = ("exec", "env", "nice", "ionice", "chrt", "taskset", "numactl", "nohup", "setsid")
_KEYWORDS = ("then", "else", "do", "{", "export", "readonly", "local")
_PIECE = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$\([^)]*\)|`[^`]*`|[^\s;&|()<>'"\\]"""
_TOKEN = re.compile(rf"#[^\n]*|\d*[<>]+&?[ \t]*(?:{_PIECE})*|((?:{_PIECE})+)|([\n;&|()])", re.S)
_VARIABLE = r"\$(?:(\w+|[@*])|\{(\w+|[@*])(?::?[-=]([^}]*))?\})"
_MAX_DEPTH = 4


def script_of(command: list[str], programs: Collection[str]) -> str | None:
    """Return the path of what may be a wrapper script."""
    for word in command:
        name = posixpath.basename(word)
        if name in programs or re.fullmatch(r"-\w*c", word):
            break
        if word.startswith("/") and name not in (*_SHELLS, *_LAUNCHERS):
            return word
    return None


def unwrap(
    command: list[str],
    programs: Collection[str],
    environment: Mapping[str, str],
    files: Mapping[str, str],
    depth: int = 0,
) -> list[str] | None:
    """Return the command that runs one of `programs` in the end, or None if it does not show."""
    if not command or depth > _MAX_DEPTH:
        return None
    name, arguments = posixpath.basename(command[0]), command[1:]
    if name in programs:
        return command
    variables = dict(environment)
    if name in _LAUNCHERS:
        starts = (i for i, word in enumerate(arguments) if "/" in word or word in programs)
        rests = (arguments[i:] for i in starts if "=" not in arguments[i])
        return unwrap(next(rests, []), programs, variables, files, depth + 1)
    inline = [i for i, word in enumerate(arguments[:-1]) if re.fullmatch(r"-\w*c", word)]
    if name in _SHELLS and inline:
        script, positional = arguments[inline[0] + 1], arguments[inline[0] + 3 :]
    elif path := script_of(command, programs):
        script, positional = files.get(path, ""), command[command.index(path) + 1 :]
    else:
        return None
    found = None
    for inner in _commands(script, variables, positional):
        found = unwrap(inner, programs, variables, files, depth + 1) or found
    return found


def _commands(script: str, variables: dict[str, str], positional: list[str]) -> Iterator[list[str]]:
    """Yield each simple command, and record the script's assignments in `variables`."""
    variables.update(dict.fromkeys("@*", " ".join(positional)))
    words: list[str] = []
    for word, end in _TOKEN.findall(script.replace("\\\n", "") + "\n"):
        if end:
            yield words
            words = []
        elif word in ('"$@"', '"${@}"'):
            words += positional
        elif not words and (assigned := re.match(r"(\w+)=(.*)", word, re.S)):
            variables[assigned[1]] = "".join(_expand(assigned[2], variables, split=False))
        elif word and (words or word not in _KEYWORDS):
            words += _expand(word, variables, split=True)


def _expand(word: str, variables: Mapping[str, str], *, split: bool) -> list[str]:
    def value(match: re.Match[str]) -> str:
        if match[0].startswith("\\"):
            return match[0][1]
        return variables.get(match[1] or match[2]) or match[3] or ""

    def piece(match: re.Match[str]) -> str:
        text = match[0]
        if text[0] == "'":
            return text[1:-1]
        if text[0] == '"':
            return re.sub(rf'{_VARIABLE}|\\["\\$`]', value, text[1:-1])
        # A NUL, which no argument can hold, marks where an unquoted variable splits.
        return re.sub(r"\s+", "\0", value(match)) if split and text[0] == "$" else value(match)

    expanded = re.sub(rf"""{_VARIABLE}|'[^']*'|"(?:\\.|[^"\\])*"|\\.""", piece, word, flags=re.S)
    return [part for part in expanded.split("\0") if part]
