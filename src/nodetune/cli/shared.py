"""Options and helpers that the commands share."""

import json
import re
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodetune.connectors import CONTEXT_VARIABLE
from nodetune.errors import failing_as
from nodetune.model import documents
from nodetune.report.text import console, plain

if TYPE_CHECKING:
    from nodetune.deploy.remote import Remote

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path)
file_option: Callable[..., Decorator] = partial(click.option, type=PATH, metavar="FILE")
folder_option: Callable[..., Decorator] = partial(click.option, type=PATH, metavar="DIR")
limit_option = click.option(
    "--limit", multiple=True, metavar="PATTERN", help="Only these groups or hosts."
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
    from nodetune.deploy import fleet

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return fleet.load(inventory, limit, timeout_s)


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
    with failing_as(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
