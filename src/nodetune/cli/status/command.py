"""`nodetune status`."""

from collections.abc import Sequence

import click

from nodetune.cli import shared
from nodetune.cli.status.report import HOSTS_WITH_POD_TABLES, show_statuses
from nodetune.cli.terminal import console
from nodetune.fleet.outcome import worst
from nodetune.fleet.status import read_statuses


@click.command()
@click.argument("inventory")
@shared.limit_option
@shared.timeout_option
@shared.json_option
def status(inventory: str, limit: Sequence[str], timeout_s: int, as_json: bool) -> int:
    """Show each node's state, and its pods' tiers, CPU wait and throttling. Only reads."""
    fleet = shared.connect(inventory, limit, timeout_s)
    statuses = read_statuses(fleet, with_pods=as_json or len(fleet.names) <= HOSTS_WITH_POD_TABLES)
    if as_json:
        shared.print_hosts({name: found.as_json() for name, found in statuses.items()})
    else:
        show_statuses(console(), statuses)
    return worst([found.exit_status for found in statuses.values()])
