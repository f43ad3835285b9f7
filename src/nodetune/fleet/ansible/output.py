"""The converted inventory, and its text as a Python file."""

import keyword
from dataclasses import dataclass, field
from typing import Any

_HEAD = '''\
import atexit
import tempfile


def _ssh_config(text):
    """pyinfra reads jump hosts only from a file."""
    file = tempfile.NamedTemporaryFile("w", encoding="utf-8")
    atexit.register(file.close)
    print(text, file=file, flush=True)
    return file.name

'''


@dataclass
class Converted:
    hosts: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's data
    ssh_configs: dict[str, str] = field(default_factory=dict)  # by host
    groups: dict[str, list[str]] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)  # each with its hosts

    def as_python(self) -> str:
        numbers = {text: n for n, text in enumerate(dict.fromkeys(self.ssh_configs.values()), 1)}
        lines = [_HEAD] if numbers else []
        lines += [f"_ssh_{number} = _ssh_config({text!r})" for text, number in numbers.items()]
        lines.append("all = [")
        for name, data in self.hosts.items():
            entries = [f"{key!r}: {value!r}" for key, value in data.items()]
            if name in self.ssh_configs:
                entries.append(f"'ssh_config_file': _ssh_{numbers[self.ssh_configs[name]]}")
            lines.append(f"    ({name!r}, {{{', '.join(entries)}}}),")
        lines.append("]")
        # In one call, since a group may have any name, even that of a function used here.
        awkward = {g: hosts for g, hosts in self.groups.items() if not _is_free_name(g)}
        lines += [f"{g} = {hosts!r}" for g, hosts in self.groups.items() if g not in awkward]
        return "\n".join([*lines, *([f"globals().update({awkward!r})"] if awkward else [])])


def _is_free_name(name: str) -> bool:
    taken = ("globals", "atexit", "tempfile", "print")
    return (
        name.isidentifier() and name.isascii() and not keyword.iskeyword(name) and name not in taken
    )
