"""Parses GRUB's script language, and expands its words."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from nodetune.model.errors import InputError

LINUX_COMMANDS = ("linux", "linuxefi", "linux16")
_MAX_DEPTH = 50
_QUOTED = r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'"""
_VARIABLE = r"\$(?:\{([\w?#@*]+)\}|([A-Za-z_]\w*|\d+|[?#@*]))"
_TOKEN = re.compile(
    rf"""(?:[ \t\r]|\\\r?\n|#[^\n]*)+|(?P<word>[\n;{{}}]|(?:{_QUOTED}|\$\{{[^}}]*\}}"""
    r"""|[^ \t\r\n;{}\\'"])+)|(?P<stray>.)""",
    re.DOTALL,
)
_PART = re.compile(rf"{_QUOTED}|{_VARIABLE}|[^\\'\"$]+|.", re.DOTALL)
_IN_QUOTES = re.compile(rf'\\\n|\\(?P<escaped>[$"\\])|{_VARIABLE}')


@dataclass
class GrubCommand:
    words: list[str]  # as written
    spans: list[tuple[int, int]]
    entry: str  # the title of the menu entry that it is in, or is
    # Of `if`: conditions and branches in turn. Of a loop: its condition, and its body.
    blocks: list[list[GrubCommand]] = field(default_factory=list)
    body: str = ""  # the text between its braces

    @property
    def arguments_span(self) -> tuple[int, int]:
        """Where the words after a `linux` command's file are."""
        return self.spans[1][1], self.spans[-1][1]


@lru_cache(maxsize=32)
def parse(text: str) -> list[GrubCommand]:
    return _Parser(text).block((), "", 0)[0]


def walk(commands: list[GrubCommand]) -> Iterator[GrubCommand]:
    for command in commands:
        yield command
        for block in command.blocks:
            yield from walk(block)


def linux_commands(text: str) -> list[GrubCommand]:
    return [c for c in walk(parse(text)) if c.words[0] in LINUX_COMMANDS and c.words[1:]]


def rewrite(text: str, commands: list[GrubCommand], edit: Callable[[str], str]) -> str:
    """Return the script with `edit` applied to the arguments of these `linux` commands."""
    for command in reversed(commands):
        start, end = command.arguments_span
        text = f"{text[:start]} {edit(arguments_of(text, command))}".rstrip(" ") + text[end:]
    return text


def arguments_of(text: str, command: GrubCommand) -> str:
    """Return the arguments of a `linux` command as written, on one line."""
    start, end = command.arguments_span
    return re.sub(r"\\\r?\n", "", text[start:end]).strip()


def expand(words: list[str], value_of: Callable[[str], str] = lambda name: "") -> list[str]:
    return [field for word in words for field in _fields(word, value_of)]


def variables_in(text: str) -> list[str]:
    return [braced or bare for braced, bare in re.findall(_VARIABLE, text)]


def _fields(word: str, value_of: Callable[[str], str]) -> list[str]:
    def in_quotes(match: re.Match[str]) -> str:
        name = match[2] or match[3]
        return value_of(name) if name else match["escaped"] or ""

    fields: list[str | None] = [None]
    for match in _PART.finditer(word.replace("\r", "")):
        part = match[0]
        if name := match[1] or match[2]:
            first, *others = re.split(r"\s+", value_of(name))
            fields[-1] = (fields[-1] or "") + first if first else fields[-1]
            fields += [other or None for other in others]
        elif part != "\\\n":
            if part[0] == '"':
                part = _IN_QUOTES.sub(in_quotes, part[1:-1])
            elif part[0] in "'\\":
                part = part[1:-1] if part[0] == "'" else part[1:]
            fields[-1] = (fields[-1] or "") + part
    return [each for each in fields if each is not None]


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = [match for match in _TOKEN.finditer(text) if match.lastgroup][::-1]
        self._position = 0

    def block(self, ends: tuple[str, ...], entry: str, depth: int) -> tuple[list[GrubCommand], str]:
        """Parse up to one of the words `ends`. Return the commands, and that word."""
        if depth > _MAX_DEPTH:
            raise self._error(f"blocks are nested over {_MAX_DEPTH} deep")
        commands: list[GrubCommand] = []
        while self._tokens:
            word = self._take()[0]
            if word in ends:
                return commands, word
            if word in ("then", "elif", "else", "fi", "do", "done", "{", "}"):
                raise self._error(f"`{word}` is out of place")
            if word not in ("\n", ";"):
                commands.append(self._command(word, entry, depth + 1))
        if ends:
            raise self._error(f"`{ends[-1]}` is missing")
        return commands, ""

    def _command(self, name: str, entry: str, depth: int) -> GrubCommand:
        command = GrubCommand([name], [(self._position - len(name), self._position)], entry)

        def add_block(*ends: str) -> str:
            block, end = self.block(ends, command.entry, depth)
            command.blocks.append(block)
            return end

        if name == "if":
            end = "elif"
            while end == "elif":
                add_block("then")
                end = add_block("elif", "else", "fi")
            if end == "else":
                add_block("fi")
            return command
        while name not in ("while", "until") and self._next() not in ("", "\n", ";", "{", "}"):
            token = self._take()
            command.words.append(token[0])
            command.spans.append(token.span())
        while name == "function" and self._next() == "\n":
            self._take()
        if name in ("for", "while", "until"):
            add_block("do")
            add_block("done")
        elif self._next() == "{":
            start = self._take().end()
            if name == "menuentry":
                command.entry = title_and_id(expand(command.words[1:]))[0]
            add_block("}")
            command.body = self._text[start : self._position - 1]
        return command

    def _next(self) -> str:
        return self._tokens[-1][0] if self._tokens else ""

    def _take(self) -> re.Match[str]:
        token = self._tokens.pop()
        self._position = token.end()
        if token["stray"]:
            raise self._error("a quote is not closed")
        return token

    def _error(self, cause: str) -> InputError:
        line = self._text.count("\n", 0, self._position) + 1
        return InputError(f"line {line}: {cause}")


def title_and_id(arguments: list[str]) -> tuple[str, str]:
    """Return the title and id that these arguments of `menuentry` give."""
    options, plain, words = {}, [], iter(arguments)
    for word in words:
        name, has_value, value = word.partition("=")
        if name in ("--id", "--class", "--users", "--hotkey", "--source"):
            options[name] = value if has_value else next(words, "")
        elif not word.startswith("--"):
            plain.append(word)
    title = plain[0] if plain else ""
    return title, options.get("--id", title)
