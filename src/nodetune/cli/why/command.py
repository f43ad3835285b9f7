"""`nodetune why`."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodetune.cli import shared
from nodetune.cli.terminal import console, plain
from nodetune.cli.why.fleet_answers import EpisodeSpool, WorstEpisodes
from nodetune.cli.why.timeline import timeline
from nodetune.model.errors import NodetuneError, failing_as
from nodetune.node.recorder.attribution import question, text
from nodetune.node.recorder.recall import recall
from nodetune.node.recorder.watch import watch

if TYPE_CHECKING:
    from nodetune.fleet.remote import Remote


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
    worst, spool = WorstEpisodes(), _open_spool() if as_json else None

    def keep(host: str, found: dict[str, Any]) -> dict[str, Any]:
        if spool:
            spool.add(host, found)
        return worst.take_from(host, found)

    answers = ask(shared.connect(inventory, limit, timeout_s), asked, keep=keep)
    hosts = dict(sorted(answers.items(), key=lambda item: -item[1]["lost_s"]))
    worst.give_back(hosts)
    if spool:
        sys.stdout.writelines(spool.document(hosts))
    else:
        console().print(plain(text.describe(hosts, asked.pod)), end="")
    if html:
        shared.save(html, timeline(hosts, asked.pod).encode())
    return 0 if asked.is_answered_by(hosts.values()) else 1


def _open_spool() -> EpisodeSpool:
    with failing_as("cannot make a temporary file", NodetuneError):
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    return EpisodeSpool(click.get_current_context().with_resource(file))


def ask(
    remotes: "Sequence[Remote]",
    asked: question.Question,
    watch_s: int = question.DEFAULT_WATCH_S,
    keep: Callable[[str, dict[str, Any]], dict[str, Any]] = lambda host, found: found,
) -> dict[str, dict[str, Any]]:
    """Return each host's answer. One with no recorder is watched for `watch_s`.

    `keep` gets each answer as it arrives, and returns the part of it that is to stay in memory.
    """
    from nodetune.fleet.parallel import each

    def answer(remote: "Remote") -> dict[str, Any]:
        if not asked.watch_s and (
            found := remote.call(recall, pod=asked.pod, seconds=asked.seconds, end_s=asked.end_s)
        ):
            return keep(remote.name, found)
        seconds = asked.watch_s or watch_s
        shared.progress(f"{remote.name}: watching for {seconds} s")
        found = remote.call(watch, pod=asked.pod, seconds=seconds)
        if not asked.watch_s:
            found["notes"].append(text.NO_RECORDER)
        return keep(remote.name, found)

    nothing = {"episodes": [], "lost_s": 0, "window": None, "covered": [], "notes": []}
    return {
        name: {**nothing, "error": str(found), "watched": False}
        if isinstance(found, NodetuneError)
        else found
        for name, found in each(remotes, answer, progress=shared.progress).items()
    }
