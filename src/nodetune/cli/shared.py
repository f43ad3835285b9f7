"""The options that the commands share, and what they all print."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodetune.cli import late, outputs, values
from nodetune.cli.terminal import console, plain
from nodetune.fleet.connectors.addressing import CONTEXT_VARIABLE
from nodetune.model import documents

if TYPE_CHECKING:
    from nodetune.fleet.hosts import Fleet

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
            outputs.require_apart(options[name], _files_named_beside(name))
            return command(*arguments, **options)

        return file_option(flag, name, type=values.OutputPath(), help=help)(checked)

    return decorate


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


def number_option(flag: str, default: int, metavar: str, summary: str) -> Decorator:
    kind = click.IntRange(min=1)
    return _with_default(flag, type=kind, default=default, metavar=metavar, help=summary)


def choice_option(flag: str, choices: list[str], summary: str) -> Decorator:
    """Return an option that takes its choices in any letter case. The first is the default."""
    kind = click.Choice(choices, case_sensitive=False)
    return _with_default(flag, type=kind, default=choices[0], help=summary)


def connect(
    inventory: str,
    limit: Sequence[str],
    timeout_s: int = _TIMEOUT_S,
    kubeconfig: Path | None = None,
    context: str | None = None,
) -> "Fleet":
    """Load the inventory. From here on the process is patched with gevent."""
    return late.hosts.connect(inventory, limit, progress, timeout_s, kubeconfig, context)


def progress(message: str) -> None:
    console(stderr=True).print(plain(message, "dim"))


def print_hosts(hosts: Mapping[str, Any]) -> None:
    # Streamed, since a large fleet's document is over 100 MB.
    json.dump({"version": documents.VERSION, "hosts": hosts}, sys.stdout, indent=2)
    click.echo()


def print_errors(errors: Mapping[str, object]) -> None:
    for host, error in errors.items():
        console(stderr=True).print(plain(f"Error: {host}: {error}", "red"))
