"""`nodetune status`."""

from collections.abc import Sequence

import click

from nodetune.cli import shared
from nodetune.cli.status.report import Status, show_statuses
from nodetune.cli.terminal import console
from nodetune.fleet.host_config import require_root
from nodetune.fleet.outcome import PENDING_STATUS, worst
from nodetune.model.errors import NodetuneError, Unreachable
from nodetune.node.tiers import observation

_EXIT_STATUS = {"failed": 1, "drifted": PENDING_STATUS, "pending": PENDING_STATUS}
_WINDOW_S = 2


@click.command()
@click.argument("inventory")
@shared.limit_option
@shared.timeout_option
@shared.json_option
def status(inventory: str, limit: Sequence[str], timeout_s: int, as_json: bool) -> int:
    """Show each node's state, and its pods' tiers, CPU wait and throttling. Only reads."""
    remotes = shared.connect(inventory, limit, timeout_s)
    from nodetune.fleet.parallel import each
    from nodetune.fleet.remote import Remote

    def read_status(remote: Remote) -> Status:
        node = remote.snapshot()
        require_root(node)
        try:
            observed = remote.call(observation.observe_window, _WINDOW_S)
        except NodetuneError as error:
            # The pods' tiers come from the plan.
            if isinstance(error, Unreachable) or not node.has_damaged_plan:
                raise
            observed = None
        return Status.of(node, observed)

    statuses = {
        name: Status(found) if isinstance(found, NodetuneError) else found
        for name, found in each(remotes, read_status, progress=shared.progress).items()
    }
    if as_json:
        shared.print_hosts({name: found.as_json() for name, found in statuses.items()})
    else:
        show_statuses(console(), statuses)
    return worst([_EXIT_STATUS.get(found.state, 0) for found in statuses.values()])
