"""`nodetune lab`."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from rich.table import Table

from nodetune.cli import shared
from nodetune.cli.terminal import console, plain
from nodetune.cli.verify.report import show_checks
from nodetune.lab.access import HOST
from nodetune.lab.demo import Figure, run_demo
from nodetune.lab.image import RELEASES
from nodetune.lab.variants import VARIANTS
from nodetune.lab.vm import Lab, Spec
from nodetune.model.errors import InputError

_DEFAULT_FOLDER = Path(".lab")
_INVENTORY = _DEFAULT_FOLDER / "inventory.py"
_TO_TRY = {
    f"status {_INVENTORY}": "See that the node is tuned, and each pod's tier",
    f"apply {_INVENTORY} --profile training --dry --diff": "See what another profile would change",
    f"why {_INVENTORY}": "Ask when pods lost CPU time, and who took it",
    "lab ssh": "Open a root shell on it",
    f"rollback {_INVENTORY} --reboot --yes": "Put back everything that was changed",
    "lab down": "Delete the node",
}

_folder = click.option(
    "--dir",
    "folder",
    type=shared.PATH,
    default=str(_DEFAULT_FOLDER),
    show_default=True,
    help="The node's folder.",
)
_install = click.option(
    "--install-packages", is_flag=True, help="Install QEMU and the image's tools with apt-get."
)


@click.group()
def lab() -> None:
    """A disposable QEMU node to try nodetune on."""


@lab.command()
@_folder
@_install
@click.option(
    "--release",
    type=click.Choice(RELEASES),
    default=RELEASES[0],
    show_default=True,
    help="Of Debian.",
)
@click.option(
    "--variant",
    type=click.Choice(list(VARIANTS)),
    help="Boot another firmware, boot loader or architecture.",
)
@click.option(
    "--image",
    type=shared.PATH,
    metavar="DISK",
    help="Boot this raw or qcow2 disk, leaving it unchanged.",
)
@shared.file_option("--user-data", help="For that disk's cloud-init.")
@click.option(
    "--sockets",
    type=click.IntRange(1, 2),
    default=Spec.sockets,
    show_default=True,
    help="Each is a NUMA node of 4 CPUs.",
)
def up(folder: Path, install_packages: bool, **spec: Any) -> None:
    """Boot a node, and write DIR/inventory.py for it."""
    if spec["user_data"] and not spec["image"]:
        raise click.UsageError("--user-data needs --image")
    if spec["variant"] and (spec["image"] or spec["release"] != Spec.release):
        raise click.UsageError("--variant cannot be combined with --image or --release")
    node = Lab(folder, Spec(**spec))
    node.up(shared.progress, may_install=install_packages)
    console().print(plain(node.inventory))


@lab.command()
@_folder
def down(folder: Path) -> None:
    """Stop the node and delete its disk."""
    Lab(folder).down()


@lab.command()
@_folder
@click.argument("command", nargs=-1)
def ssh(folder: Path, command: Sequence[str]) -> int:
    """Open a root shell on the node, or run COMMAND there."""
    return subprocess.call([*Lab(folder).ssh_command(), *command])


@lab.command()
@_install
@click.option(
    "--keep", is_flag=True, help="Leave the node up in .lab, and print what to try on it."
)
def demo(install_packages: bool, keep: bool) -> None:
    """Boot a node, verify, apply, reboot, verify again, and remove it."""
    node = Lab(_DEFAULT_FOLDER if keep else Path(tempfile.mkdtemp(prefix="nodetune-demo-")))
    if node.is_running:
        raise InputError(
            f"a lab node already runs in {node.folder}", hint="run `nodetune lab down` first"
        )
    out, inventory = console(), _INVENTORY if keep else _INVENTORY.name

    def show_command(command: str, options: tuple[str, ...]) -> None:
        out.print(plain(" ".join(["\n$ nodetune", command, str(inventory), *options]), "bold"))

    def show_result(command: str, result: Any) -> None:
        if command == "verify":
            show_checks(out, {HOST: result})
        else:
            out.print(f"{HOST}: {result['state']}")

    with node.running(shared.progress, may_install=install_packages, keep=keep):
        figures = run_demo(node, show_command, show_result)
    out.print(figure_table(figures))
    if not keep:
        out.print("The lab node is removed.")
        return
    out.print("The lab node is still up. Try these:")
    for command, purpose in _TO_TRY.items():
        out.print(plain(f"\n  # {purpose}", "dim"))
        out.print(plain(f"  nodetune {command}"))


def figure_table(figures: list[Figure]) -> Table:
    table = Table("", "Before", "After", title="The lab node")
    for figure in figures:
        table.add_row(figure.name, figure.before, figure.after)
    return table
