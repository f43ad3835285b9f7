"""`nodetune compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodetune import comparison
from nodetune.checking.baseline import saved_json
from nodetune.cli import shared
from nodetune.comparison import sources
from nodetune.comparison.traits import Traits, of_jitter
from nodetune.errors import NodetuneError
from nodetune.model import documents
from nodetune.report.comparison import FleetReport
from nodetune.report.outcome import PENDING_STATUS, worst
from nodetune.report.text import console

if TYPE_CHECKING:
    from nodetune.deploy.remote import Remote


@click.command()
@click.argument("nodes", nargs=-1, required=True, metavar="(INVENTORY | CAPTURE...)")
@shared.limit_option
@click.option("--jitter", is_flag=True, help="Also run the jitter probe, which loads each host.")
@shared.file_option("--verify", "saved", help="Add the failures and jitter of a verify --json.")
@shared.timeout_option
@shared.file_option("--html", help="Write a self-contained report.")
@shared.json_option
def compare(
    nodes: Sequence[str],
    limit: Sequence[str],
    jitter: bool,
    saved: Path | None,
    timeout_s: int,
    html: Path | None,
    as_json: bool,
) -> int:
    """Name the nodes that differ from others of their shape. Only reads."""
    failed_checks, measured = _read_verify(saved) if saved else ({}, {})
    found: dict[str, Any]
    if len(nodes) == 1 and not sources.is_capture(Path(nodes[0])):
        found = _read_hosts(shared.connect(nodes[0], limit, timeout_s), jitter)
    elif limit or jitter:
        raise click.UsageError("--limit and --jitter need an INVENTORY")
    else:
        found = sources.read_captures(sources.find_captures([Path(node) for node in nodes]))
    errors = {name: error for name, error in found.items() if isinstance(error, NodetuneError)}
    # A capture's name is its host's, made safe for a file.
    names = {host: shared.file_name(host) if host not in found else host for host in measured}
    extra = {names[host]: traits for host, traits in measured.items()}
    traits = {
        name: {**extra.get(name, {}), **t} for name, t in found.items() if isinstance(t, dict)
    }
    report = FleetReport(
        comparison.compare(traits),
        {name: str(error) for name, error in errors.items()},
        {names[host]: checks for host, checks in failed_checks.items() if names[host] in found},
    )
    if as_json:
        click.echo(documents.dump(report.as_json()), nl=False)
    else:
        report.show(console())
    shared.print_errors(errors)
    if html:
        shared.save(html, report.page().encode())
    differs = PENDING_STATUS if report.comparison.differences else 0
    return worst([differs, *(error.exit_status for error in errors.values())])


def _read_hosts(remotes: "list[Remote]", jitter: bool) -> dict[str, Traits | NodetuneError]:
    from nodetune.checking import runner
    from nodetune.checking.context import VerifyContext
    from nodetune.deploy.parallel import PARALLEL, each

    def read(remote: "Remote") -> Traits:
        traits = sources.read_host(remote.call, remote.snapshot())
        if jitter:
            traits |= of_jitter(VerifyContext(runner.connection_to(remote), None).probe("jitter"))
        return traits

    return each(remotes, read, runner.MOST_FORKS if jitter else PARALLEL, progress=shared.progress)


def _read_verify(path: Path) -> tuple[dict[str, list[dict[str, str]]], dict[str, Traits]]:
    """Return each host's failed checks, and its measured jitter."""
    failed, measured = {}, {}
    with saved_json(path, "verify", "checks") as saved:
        for host, result in saved["hosts"].items():
            checks = (check for check in result["checks"] if check["status"] == "fail")
            failed[host] = [{key: str(check[key]) for key in ("id", "detail")} for check in checks]
            probed = result["measurements"].get("jitter")
            measured[host] = of_jitter(probed) if probed else {}
    return failed, measured
