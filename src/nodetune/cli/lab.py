"""`nodetune lab`."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from nodetune.cli import shared
from nodetune.cli.terminal import console, plain
from nodetune.lab.demo import run_demo
from nodetune.lab.image import RELEASES
from nodetune.lab.variants import VARIANTS
from nodetune.lab.vm import Lab, Spec

_folder = click.option(
    "--dir",
    "folder",
    type=shared.PATH,
    default=".lab",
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
def demo(install_packages: bool) -> None:
    """Boot a node, verify, apply, reboot, verify again, and remove it."""
    run_demo(console(), shared.progress, may_install=install_packages)
