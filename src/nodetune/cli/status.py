"""`nodetune status`."""

from collections.abc import Sequence
from typing import Any

import click

from nodetune.cli import shared
from nodetune.deploy.intent import require_root
from nodetune.errors import NodetuneError
from nodetune.report.outcome import PENDING_STATUS, Outcome, worst
from nodetune.report.status import show_status, status_of
from nodetune.report.text import console

_EXIT_STATUS = {"failed": 1, "drifted": PENDING_STATUS, "pending": PENDING_STATUS}


@click.command()
@click.argument("inventory")
@shared.limit_option
@shared.json_option
def status(inventory: str, limit: Sequence[str], as_json: bool) -> int:
    """Show each node's state, and its pods' tiers, CPU wait and throttling. Only reads."""
    remotes = shared.connect(inventory, limit)
    from nodetune.deploy.parallel import each
    from nodetune.deploy.remote import Remote

    def look(remote: Remote) -> dict[str, Any]:
        node = remote.look()
        require_root(node)
        return status_of(node, remote.call("nodetune.node.pods:observe_window"))

    hosts = {
        name: Outcome(error=found).as_json(dry=True) if isinstance(found, NodetuneError) else found
        for name, found in each(remotes, look).items()
    }
    if as_json:
        shared.print_hosts(hosts)
    else:
        for name, found in hosts.items():
            show_status(console(), name, found)
    return worst([_EXIT_STATUS.get(found["state"], 0) for found in hosts.values()])
