"""`nodetune why`."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from nodetune.cli import outputs, shared
from nodetune.cli.terminal import console, plain
from nodetune.cli.why.spool import EpisodeSpool
from nodetune.cli.why.timeline import timeline
from nodetune.fleet.why import worst_losses
from nodetune.model.errors import NodetuneError, failing_as
from nodetune.node.recorder.attribution import question, text


@click.command()
@click.argument("inventory")
@shared.limit_option
@click.option("--pod", metavar="NAMESPACE/NAME", help="Only this pod.")
@click.option("--since", metavar="8h", help=f"How far back. Default: {question.DEFAULT_SINCE}.")
@click.option("--at", metavar="TIME", help="The hour around a time, such as 03:00.")
@click.option(
    "--watch",
    metavar="60s",
    help="Watch from now on instead. A node with no recorder is watched for "
    f"{question.DEFAULT_WATCH_S} s.",
)
@shared.output_option("--html", help="Also write a timeline.")
@shared.timeout_option
@shared.json_option
def why(
    inventory: str,
    limit: Sequence[str],
    pod: str | None,
    since: str | None,
    at: str | None,
    watch: str | None,
    html: Path | None,
    timeout_s: int,
    as_json: bool,
) -> int:
    """Say when pods lost CPU time, who took it, and what to change. Only reads."""
    asked = question.parse(pod, since, at, watch)
    spool = _open_spool() if as_json else None
    fleet = shared.connect(inventory, limit, timeout_s)
    hosts = worst_losses(fleet, asked, spool.add if spool else None)
    if spool:
        sys.stdout.writelines(spool.document(hosts))
    else:
        console().print(plain(text.describe(hosts, asked.pod)), end="")
    if html:
        outputs.save(html, timeline(hosts, asked.pod).encode())
    return 0 if asked.is_answered_by(hosts.values()) else 1


def _open_spool() -> EpisodeSpool:
    with failing_as("cannot make a temporary file", NodetuneError):
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    return EpisodeSpool(click.get_current_context().with_resource(file))
