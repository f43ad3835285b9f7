"""Options and helpers that the commands share."""

import contextlib
import errno
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodetune.cli import values
from nodetune.cli.terminal import console, plain
from nodetune.fleet.connectors import host_list
from nodetune.fleet.connectors.addressing import CONTEXT_VARIABLE
from nodetune.model import documents
from nodetune.model.errors import InputError, failing_as
from nodetune.node.linux import files

if TYPE_CHECKING:
    from nodetune.fleet.remote import Remote

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = values.InputPath()
file_option: Callable[..., Decorator] = partial(click.option, type=PATH, metavar="FILE")
folder_option: Callable[..., Decorator] = partial(click.option, type=PATH, metavar="DIR")
limit_option = click.option(
    "--limit", type=values.HostPattern(), multiple=True, help="Only these groups or hosts."
)
profile_option = file_option("--profile", help="A TOML profile, or the name of a shipped one.")
checks_option = folder_option("--checks", "site_folder", help="Also run a site's own checks.")
kubeconfig_option = file_option("--kubeconfig", help="In place of $KUBECONFIG or ~/.kube/config.")
context_option = click.option(
    "--context", metavar="NAME", envvar=CONTEXT_VARIABLE, help="The kubeconfig's context."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
_TIMEOUT_S = 120
_with_default: Callable[..., Decorator] = partial(click.option, show_default=True)
timeout_option = _with_default(
    "--timeout",
    "timeout_s",
    type=click.IntRange(1, 86400),
    default=_TIMEOUT_S,
    metavar="SECONDS",
    help="How long a host may leave one step unanswered.",
)


def output_option(flag: str, name: str = "", *, help: str) -> Decorator:
    """Return an option for a file to write. It may not be one that another parameter names."""
    name = name or flag.removeprefix("--")

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(command)
        def checked(*arguments: Any, **options: Any) -> Any:
            require_apart(options[name], _files_named_beside(name))
            return command(*arguments, **options)

        return file_option(flag, name, type=values.OutputPath(), help=help)(checked)

    return decorate


def require_apart(output: Path | None, others: Iterable[Path]) -> None:
    """Refuse an output that is one of these files, under any name."""
    for other in others:
        if output and _is_same_file(output, other):
            raise InputError(
                f"{output} is the same file as {other}, which writing it would destroy",
                hint="write to another file",
            )


def _files_named_beside(name: str) -> Iterator[Path]:
    """Yield the paths in the running command's other parameters. Any argument may be a path."""
    context = click.get_current_context()
    for parameter in context.command.params:
        may_be_a_path = isinstance(parameter, click.Argument) or isinstance(
            parameter.type, values.InputPath
        )
        given = context.params.get(parameter.name or "")
        if given and may_be_a_path and parameter.name != name:
            yield from map(Path, given if isinstance(given, tuple) else [given])


def _is_same_file(one: Path, other: Path) -> bool:
    try:
        # A terminal or /dev/null can take any number of outputs.
        return one.samefile(other) and one.is_file()
    except OSError:  # it is yet to be written
        return os.path.realpath(one) == os.path.realpath(other)


def number_option(flag: str, default: int, metavar: str, summary: str) -> Decorator:
    kind = click.IntRange(min=1)
    return _with_default(flag, type=kind, default=default, metavar=metavar, help=summary)


def choice_option(flag: str, choices: list[str], summary: str) -> Decorator:
    """Return an option that takes its choices in any letter case. The first is the default."""
    kind = click.Choice(choices, case_sensitive=False)
    return _with_default(flag, type=kind, default=choices[0], help=summary)


def connect(inventory: str, limit: Sequence[str], timeout_s: int = _TIMEOUT_S) -> "list[Remote]":
    """Load the inventory, and return a Remote for each chosen host."""
    # This patches the process with gevent, so import modules that use SSH only after it.
    from nodetune.fleet import pyinfra_inventory

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    remotes = pyinfra_inventory.load(inventory, limit, timeout_s)
    if host_list.unmatched:  # a pool that is scaled to zero, or a misspelt label
        progress(f"Note: {host_list.describe_unmatched()}")
    return remotes


def progress(message: str) -> None:
    console(stderr=True).print(plain(message, "dim"))


def print_hosts(hosts: Mapping[str, Any]) -> None:
    # Streamed, since a large fleet's document is over 100 MB.
    json.dump({"version": documents.VERSION, "hosts": hosts}, sys.stdout, indent=2)
    click.echo()


def print_errors(errors: Mapping[str, object]) -> None:
    for host, error in errors.items():
        console(stderr=True).print(plain(f"Error: {host}: {error}", "red"))


def file_name(host: str) -> str:
    """Return a safe file name that no other host's name maps to."""
    return re.sub(r"[^\w@.-]|^\.", lambda match: f"%{ord(match[0]):02X}", host)


def save(path: Path, content: bytes) -> None:
    with replacing(path) as new:
        new.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield where to write an output. It gets its name only once it is whole."""
    with failing_as(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        target = os.path.realpath(path)
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if path.exists() and not _can_be_replaced(path, target):
            yield path
            return
        os.umask(umask := os.umask(0o077))
        with files.replacing(target, 0o666 & ~umask) as new:
            yield Path(new)


def _can_be_replaced(path: Path, target: str) -> bool:
    """Not a pipe, a terminal, an open descriptor, a mounted file or another user's."""
    if not path.is_file() or str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return False
    is_ours = os.geteuid() in (0, path.stat().st_uid)
    return is_ours and os.access(os.path.dirname(target), os.W_OK) and not os.path.ismount(target)
