"""`nodetune bake`."""

from collections.abc import Sequence
from pathlib import Path

import click

from nodetune.cli import shared
from nodetune.cli.change.report import show_outcomes
from nodetune.cli.terminal import console
from nodetune.fleet import baking
from nodetune.fleet.outcome import worst


@click.command()
@click.argument("inventory", required=False)
@shared.folder_option("--root", help="A mounted image, or a chroot.")
@click.option(
    "--machine",
    type=shared.PATH,
    metavar="DIR_OR_TAR",
    help="The hardware it will boot on, or `example`. Without it, each node plans for itself.",
)
@shared.profile_option
@shared.limit_option
@shared.timeout_option
@click.option("--dry", is_flag=True, help="Show the changes; make none.")
@click.option("--allow-local", is_flag=True, help="Allow changes to this machine's own root.")
@shared.json_option
def bake(
    inventory: str | None,
    root: Path | None,
    machine: Path | None,
    profile: Path | None,
    limit: Sequence[str],
    timeout_s: int,
    dry: bool,
    allow_local: bool,
    as_json: bool,
) -> int:
    """Make an image boot tuned. It writes files and enables units, and starts nothing."""
    if bool(root) == bool(inventory):
        raise click.UsageError("give --root DIR, or the INVENTORY of a build VM")
    request = baking.BakeRequest(profile, machine, dry=dry, allow_local=allow_local)
    if inventory:
        outcomes = baking.bake_hosts(shared.connect(inventory, limit, timeout_s), request)
    else:
        outcomes = {str(root): baking.bake_root(str(root), request)}
    if as_json:
        shared.print_hosts({name: outcome.as_json(dry=dry) for name, outcome in outcomes.items()})
    else:
        show_outcomes(console(), outcomes, dry=dry, diffs=dry)
    return worst([outcome.exit_status(dry=dry) for outcome in outcomes.values()])
