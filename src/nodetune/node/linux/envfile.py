"""Files of NAME=value lines, as systemd's EnvironmentFile= reads them."""

from __future__ import annotations

import re

# A quote that is never closed runs to the end of the file.
_QUOTED = r"""(?:"(?P<double>(?:\\.|[^"\\])*)(?:"|\\?\Z)|'(?P<single>[^']*)(?:'|\Z))[ \t]*"""
_LINE = re.compile(
    r"[ \t]*(?:[#;][^\r\n]*|(?P<name>[^\s#;][^=\r\n]*)=[ \t]*"
    rf"(?P<value>(?:{_QUOTED})*(?:\\.?|[^\\\r\n])*)|[^\r\n]*)\r?\n?",
    re.DOTALL,
)


def parse(text: str) -> dict[str, str]:
    return {name: _unquote(match["value"]) for name, match in _assignments(text)}


def assign(text: str, name: str, value: str | None) -> str:
    """Rewrite the assignment that wins, or with None remove every one."""
    found = [match for assigned, match in _assignments(text) if assigned == name]
    if value is None:
        for match in reversed(found):
            text = text[: match.start()] + text[match.end() :]
        return text
    escaped = re.sub(r'(["\\$`])', r"\\\1", value)
    line = f'{name}="{escaped}"\n'
    if found:
        return text[: found[-1].start()] + line + text[found[-1].end() :]
    return text + ("\n" if text and not text.endswith("\n") else "") + line


def _assignments(text: str) -> list[tuple[str, re.Match[str]]]:
    """Leave out invalid names, such as `export NAME`."""
    named = (((match["name"] or "").rstrip(" \t"), match) for match in _LINE.finditer(text))
    return [(name, match) for name, match in named if name.isascii() and name.isidentifier()]


def _unquote(raw: str) -> str:
    """Remove a value's quotes, which count only at its start or straight after other quotes."""
    value = ""
    while match := re.match(_QUOTED, raw, re.DOTALL):
        value += match["single"] or re.sub(r'\\(?:\n|(["\\$`]))', r"\1", match["double"] or "")
        raw = raw[match.end() :]
    return value + re.sub(r"\\(?:[\r\n]|(.)|\Z)|[ \t]+\Z", r"\1", raw)
