"""`nodetune plan` and `nodetune capture`. Neither changes a node."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from nodetune.cli import late, outputs, shared
from nodetune.cli.plan.gke import node_system_config
from nodetune.cli.plan.report import show_plan
from nodetune.cli.terminal import console, plain
from nodetune.fleet import captures, plans
from nodetune.fleet.outcome import worst
from nodetune.fleet.plans import PlanReport
from nodetune.model.errors import NodetuneError


@click.command()
@click.argument("inventory", required=False)
@click.option(
    "--machine", type=shared.PATH, metavar="DIR_OR_TAR", help="A saved machine, or `example`."
)
@shared.profile_option
@shared.limit_option
@shared.folder_option("--out", help="Write the files it would install.")
@click.option("--gke", is_flag=True, help="Print GKE's node system configuration for the plan.")
@shared.timeout_option
@shared.json_option
def plan(
    inventory: str | None,
    machine: Path | None,
    profile: Path | None,
    limit: Sequence[str],
    out: Path | None,
    gke: bool,
    timeout_s: int,
    as_json: bool,
) -> int:
    """Show how a node's CPUs would be split, and why."""
    if gke and as_json:
        raise click.UsageError("give --gke or --json, not both")
    write_files = partial(_write_files, out) if out else None
    if machine and not inventory:
        planned = plans.plan_saved(machine, profile, write_files)
    elif inventory and not machine:
        planned = plans.plan_hosts(
            shared.connect(inventory, limit, timeout_s), profile, write_files
        )
    else:
        raise click.UsageError("give an INVENTORY or --machine; try `--machine example`")
    errors = {name: found for name, found in planned.items() if isinstance(found, NodetuneError)}
    reports = {name: found for name, found in planned.items() if isinstance(found, PlanReport)}
    if as_json:
        shared.print_hosts({name: _as_json(found) for name, found in planned.items()})
    elif gke:
        configs = dict.fromkeys(node_system_config(report.plan) for report in reports.values())
        click.echo("---\n".join(configs), nl=False)
    else:
        for name, report in reports.items():
            show_plan(console(), name, report)
    return _report(errors)


@click.command()
@click.argument("inventory")
@shared.limit_option
@shared.folder_option("--out", required=True, help="Where to save them.")
@shared.timeout_option
def capture(inventory: str, limit: Sequence[str], out: Path, timeout_s: int) -> int:
    """Save each node's hardware, for `plan --machine` and `compare`."""

    def save(name: str, content: bytes) -> None:
        outputs.save(out / name, content)
        console().print(plain(out / name))

    return _report(late.live.capture(shared.connect(inventory, limit, timeout_s), save))


def _as_json(found: PlanReport | NodetuneError) -> object:
    return found.as_json() if isinstance(found, PlanReport) else {"error": str(found)}


def _write_files(out: Path, host: str, files: dict[str, str]) -> None:
    folder = out / captures.file_name(host)
    for path, text in files.items():
        # The kubelet's folder comes from the node, and must not lead out of ours.
        parts = [part for part in path.split("/") if part != ".."]
        outputs.save(folder.joinpath(*parts), text.encode())
    shared.progress(f"Wrote the files for {host} under {folder}")


def _report(errors: dict[str, NodetuneError]) -> int:
    shared.print_errors(errors)
    return worst([error.exit_status for error in errors.values()])
