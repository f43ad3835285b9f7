"""Reads and edits GRUB's generated configuration and its environment block."""

from __future__ import annotations

import re
from collections.abc import Collection

from nodetune.node.boot import grub_script
from nodetune.node.boot.grub_script import GrubCommand
from nodetune.node.linux import cmdline

CONFIG = "/boot/grub/grub.cfg"
DEFAULTS = "/etc/default/grub"
TRIAL_COUNTER = "nodetune.env"  # beside grub.cfg
ENVIRONMENT_HEADER = "# GRUB Environment Block\n"
_SECTION = re.compile(r"(?s)### BEGIN (\S+) ###.*?### END")
_RECOVERY = {"single", "recovery"}


def generator_of(config: str, command: GrubCommand) -> str:
    """Return the script in /etc/grub.d that wrote a command, or "" if none did."""
    position = command.spans[0][0]
    return next((m[1] for m in _SECTION.finditer(config) if m.start() < position < m.end()), "")


def is_own(config: str, command: GrubCommand) -> bool:
    """Return whether the generator wrote a `linux` command for a kernel of this system."""
    return "/10_linux" in generator_of(config, command)


def is_recovery(command: GrubCommand) -> bool:
    return bool(_RECOVERY & set(cmdline.arguments(" ".join(command.words))))


def own_commands(config: str) -> list[GrubCommand]:
    """Return the `linux` commands of this system's own entries, except those for recovery."""
    found = grub_script.linux_commands(config)
    return [command for command in found if is_own(config, command) and not is_recovery(command)]


def carries(config: str, wanted: list[str], titles: Collection[str] = ()) -> bool:
    """Return whether the system's own entries, and those with these titles, have the arguments."""
    found = [*own_commands(config), *_titled(config, titles)]
    lines = (cmdline.arguments(grub_script.arguments_of(config, command)) for command in found)
    return bool(found or not wanted) and all(cmdline.carries(words, wanted) for words in lines)


def with_arguments(config: str, wanted: list[str], titles: Collection[str] = ()) -> str:
    """Return the configuration as its generator would write it with our `wanted` arguments."""

    def edit(line: str, added: list[str]) -> str:
        ours = cmdline.split_ours(line)[0]
        kept = [] if cmdline.owned(wanted) or cmdline.MARKER in ours else ours.split()
        return cmdline.with_ours(line, " ".join([*kept, *added]))

    marked = [*wanted, cmdline.TRIAL_VARIABLE] if wanted else []
    config = grub_script.rewrite(config, own_commands(config), lambda line: edit(line, marked))
    return grub_script.rewrite(config, _titled(config, titles), lambda line: edit(line, wanted))


def environment(block: str) -> dict[str, str]:
    """Return the variables in an environment block, such as grubenv."""
    if not block.startswith(ENVIRONMENT_HEADER):
        return {}
    found = re.findall(r"(?ms)^([^#=\n][^=\n]*)=((?:\\.|[^\\\n])*)\n", block)
    return {name: re.sub(r"(?s)\\(.)", r"\1", value) for name, value in found}


def _titled(config: str, titles: Collection[str]) -> list[GrubCommand]:
    found = grub_script.linux_commands(config)
    return [c for c in found if c.entry in titles and not is_own(config, c)]
