"""Reads and changes our kernel arguments in the boot loaders' files."""

from __future__ import annotations

import re

from nodetune.model.errors import InputError
from nodetune.node.boot import grub_files, grub_script
from nodetune.node.linux import cmdline

# A key names the places in a file that hold a command line. Ledgers store these names.
GRUB_OPTIONS = "options"  # an entry's first `options`, the only one that GRUB reads
ALL_OPTIONS = "all-options"
CMDLINE = "cmdline"
DEFAULTS = "GRUB_CMDLINE_LINUX"
GENERATED = "generated"  # the entries that GRUB's generator wrote for this system
# Each of these is followed by a title or a variable's name.
MENU_ENTRY, IN_GRUBENV, IN_SCRIPT = "menuentry:", "grubenv:", "set:"

_SHELL_VALUE = r"""(?:"(?P<line>(?:\\.|[^"\\])*)"|'(?P<literal>[^']*)')"""
_OPTIONS = r"[ \t]*options[ \t]+(?P<line>[^\r\n]*?)[ \t]*\r?$"
# For each kind of key: where its lines are, and a file that has one.
_FORMS = {
    GRUB_OPTIONS: (rf"(?m)\A(?:.*\n)*?{_OPTIONS}", "options {value}\n"),
    ALL_OPTIONS: (
        rf'(?m)^(?:[ \t]*options[ \t]+"(?P<literal>.*)"[ \t]*\r?$|{_OPTIONS})',
        "options {value}\n",
    ),
    CMDLINE: (r"(?m)^(?![ \t]*#)[ \t]*(?P<line>\S.*?)[ \t]*\r?$", "{value}\n"),
    DEFAULTS: (
        rf"(?ms)^[ \t]*(?:export )?{DEFAULTS}(?:_DEFAULT)?\+?={_SHELL_VALUE}",
        f'{DEFAULTS}="${DEFAULTS} {{value}}"\n',
    ),
    IN_GRUBENV: (r"(?m)^NAME=(?P<line>.*)$", "{name}={value}\n"),
    IN_SCRIPT: (rf"(?ms)^[ \t]*(?:set )?NAME={_SHELL_VALUE}", 'set {name}="{value}"\n'),
    GENERATED: ("", "### BEGIN /10_linux ###\nlinux / {value}\n### END\n"),
    MENU_ENTRY: ("", "menuentry '{name}' {{\nlinux / {value}\n}}\n"),
}
# Each line of these is a whole command line. Those of the other kinds are joined into one.
_ALTERNATIVES = (GENERATED, MENU_ENTRY, IN_SCRIPT)


class KernelArguments:
    """A key's value is our arguments and any owned keys; a line each, where entries differ."""

    def get(self, text: str, key: str) -> str | None:
        lines = [_joined(text[start:end]) for start, end in _spans(text, key)]
        if _kind(key) not in _ALTERNATIVES:
            lines = [" ".join(lines)]
        return "\n".join(dict.fromkeys(cmdline.split_ours(line)[0] for line in lines)) or None

    def set(self, text: str, key: str, value: str | None) -> str:
        if self.get(text, key) == value:
            return text
        value = (value or "").partition("\n")[0]
        kind, spans = _kind(key), _spans(text, key)
        if not spans:
            name = key[len(kind) :].replace("'", r"'\''")
            return f"{text.rstrip()}\n{_FORMS[kind][1].format(name=name, value=value)}".lstrip()
        if kind not in _ALTERNATIVES:
            # The kernel's part ends at the first `--`.
            ends = (i for i, (a, b) in enumerate(spans, 1) if cmdline.split_init(text[a:b])[1])
            spans = spans[: next(ends, None)]
        size = len(text)
        for start, end in reversed(spans):
            ours = value if kind in _ALTERNATIVES or (start, end) == spans[-1] else ""
            line = cmdline.with_ours(_joined(text[start:end]), ours)
            gap = " " if line and not _FORMS[kind][0] else ""
            text = text[:start] + gap + line + text[end:]
        return _padded(text, size) if kind == IN_GRUBENV and text.endswith("#") else text


def _kind(key: str) -> str:
    return "".join(key.partition(":")[:2])


def _spans(text: str, key: str) -> list[tuple[int, int]]:
    kind = _kind(key)
    name = key[len(kind) :]
    if kind == GENERATED:
        return [command.arguments_span for command in grub_files.own_commands(text)]
    if kind == MENU_ENTRY:
        return [c.arguments_span for c in grub_script.linux_commands(text) if c.entry == name]
    found = re.finditer(_FORMS[kind][0].replace("NAME", re.escape(name)), text)
    return [match.span("line" if match["line"] is not None else "literal") for match in found]


def _joined(line: str) -> str:
    return re.sub(r"\\\r?\n", "", line)


def _padded(block: str, size: int) -> str:
    """GRUB writes an environment block in place, so it keeps its size."""
    content = block.rstrip("#")
    if len(content) >= size:
        raise InputError(
            f"the kernel arguments do not fit in the {size} bytes of grubenv",
            hint="choose housekeeping CPUs in fewer ranges, or fewer kernel.args",
        )
    return content.ljust(size, "#")
