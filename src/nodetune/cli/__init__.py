"""The `nodetune` command."""

import io
import pkgutil
import sys

import click

from nodetune.deploy import interrupt
from nodetune.errors import NodetuneError
from nodetune.report.text import console, plain

# Each is imported when it is run: some patch the process with gevent, and all are slow to load.
_NODE_COMMANDS = ("plan", "capture", "inventory", "apply", "rollback", "status", "verify", "bake")
_ANALYSIS_COMMANDS = ("why", "compare", "monitoring", "bench", "gpu")
_COMMANDS = (*_NODE_COMMANDS, *_ANALYSIS_COMMANDS, "cluster", "tuner", "lab")
# Any other command's module has its name.
_MODULES = {"capture": "plan", "apply": "change", "rollback": "change"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = f"{__name__}.{_MODULES.get(cmd_name, cmd_name)}:{cmd_name}"
        return pkgutil.resolve_name(name) if cmd_name in _COMMANDS else None


@click.group(cls=_Commands)
@click.version_option(package_name="nodetune")
def nodetune() -> None:
    """Keep Kubernetes GPU nodes fed: plan CPUs, tune the node, and prove the effect."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not be fatal in an ASCII locale
        sys.stdout.reconfigure(errors="replace")
    try:
        status = nodetune.main(prog_name="nodetune", standalone_mode=False)
        if interrupt.requested.is_set():  # the command has printed what it had by then
            raise click.Abort
        sys.exit(status)
    except NodetuneError as error:
        console(stderr=True).print(plain(f"Error: {error}", "red"))
        sys.exit(error.exit_status)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        console(stderr=True).print("Interrupted")
        sys.exit(interrupt.Interrupted.exit_status)
