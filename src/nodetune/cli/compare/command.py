"""`nodetune compare`."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodetune.checking.baseline import saved_json
from nodetune.cli import shared
from nodetune.cli.compare.report import FleetReport
from nodetune.cli.terminal import console
from nodetune.compare import differences, sources
from nodetune.compare.traits import UNREAD, Traits, of_jitter
from nodetune.fleet import groups
from nodetune.fleet.outcome import PENDING_STATUS, worst
from nodetune.model import documents
from nodetune.model.errors import InputError, NodetuneError

if TYPE_CHECKING:
    from nodetune.fleet.remote import Remote


@click.command()
@click.argument("nodes", nargs=-1, required=True, metavar="(INVENTORY | CAPTURE...)")
@shared.limit_option
@click.option("--jitter", is_flag=True, help="Also run the jitter probe, which loads each host.")
@shared.file_option("--verify", "saved", help="Add the failures and jitter of a verify --json.")
@shared.timeout_option
@shared.output_option("--html", help="Write a self-contained report.")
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
        remotes = shared.connect(nodes[0], limit, timeout_s)
        names = _node_names(measured, {remote.name for remote in remotes}, saved)
        found = _read_hosts(remotes, jitter)
    elif limit or jitter:
        raise click.UsageError("--limit and --jitter need an INVENTORY")
    else:
        captures = sources.find_captures([Path(node) for node in nodes])
        shared.require_apart(html, captures.values())
        names = _node_names(measured, captures, saved)
        found = sources.read_captures(captures)
    errors = {name: error for name, error in found.items() if isinstance(error, NodetuneError)}
    extra = {names[host]: traits for host, traits in measured.items()}
    traits = {
        name: {**extra.get(name, {}), **t} for name, t in found.items() if isinstance(t, dict)
    }
    for name, own in traits.items():
        if unread := own.pop(UNREAD, None):
            errors[name] = NodetuneError(unread)
    report = FleetReport(
        differences.compare(traits),
        {name: str(error) for name, error in errors.items()},
        {names[host]: checks for host, checks in failed_checks.items() if checks},
        has_checks=saved is not None,
    )
    if as_json:
        click.echo(documents.dump(report.as_json()), nl=False)
    else:
        report.show(console())
    shared.print_errors(errors)
    if html:
        shared.save(html, report.page().encode())
    differs = PENDING_STATUS if report.comparison.differences else 0
    failed = 1 if report.failed_checks else 0
    return worst([differs, failed, *(error.exit_status for error in errors.values())])


def _node_names(
    hosts: Collection[str], nodes: Collection[str], saved: Path | None
) -> dict[str, str]:
    """Return the report's name for each host of the saved verify, which must be of these nodes."""
    # A capture's name is its host's, made safe for a file.
    names = {host: name if (name := shared.file_name(host)) in nodes else host for host in hosts}
    names |= {host: host for host in hosts if host in nodes}
    if saved and not any(name in nodes for name in names.values()):
        there, here = groups.names(sorted(hosts)) or "none", groups.names(sorted(nodes))
        raise InputError(
            f"{saved} is about none of these nodes: it has {there}, and they are {here}",
            hint="verify and compare the same inventory, and keep the captures' names",
        )
    return names


def _read_hosts(remotes: "list[Remote]", jitter: bool) -> dict[str, Traits | NodetuneError]:
    from nodetune.checking import runner
    from nodetune.checking.context import VerifyContext
    from nodetune.fleet.parallel import PARALLEL, each

    def read(remote: "Remote") -> Traits:
        traits = sources.read_host(remote)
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
