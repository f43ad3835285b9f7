"""`nodetune plan` and `nodetune capture`. Neither changes a node."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nodetune.cli import shared
from nodetune.cli.plan.gke import node_system_config
from nodetune.cli.plan.report import PlanReport
from nodetune.cli.terminal import console, plain
from nodetune.compare import sources
from nodetune.compare.traits import UNREAD
from nodetune.fleet import captures
from nodetune.fleet.host_config import HostConfig
from nodetune.fleet.outcome import worst
from nodetune.model.errors import InputError, NodetuneError
from nodetune.model.plan import Plan
from nodetune.model.profile import Profile
from nodetune.node.apply.preflight import problems as preflight
from nodetune.node.apply.preview import installed_files
from nodetune.node.gpu.health import examination, faults
from nodetune.node.gpu.health.readings import HealthReport
from nodetune.node.knobs.knob import DesiredState
from nodetune.node.platform import Platform
from nodetune.node.snapshots import live
from nodetune.planning import kernel_args
from nodetune.planning.planner import make_plan
from nodetune.profiles import loading

if TYPE_CHECKING:
    from nodetune.fleet.remote import Remote

Planned = dict[str, PlanReport | NodetuneError]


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
    if machine and not inventory:
        planned = _plan_saved(machine, profile, out)
    elif inventory and not machine:
        planned = _plan_hosts(shared.connect(inventory, limit, timeout_s), profile, out)
    else:
        raise click.UsageError("give an INVENTORY or --machine; try `--machine example`")
    errors = {name: found for name, found in planned.items() if isinstance(found, NodetuneError)}
    reports = {name: found for name, found in planned.items() if isinstance(found, PlanReport)}
    if as_json:
        hosts = {name: {"error": str(error)} for name, error in errors.items()}
        hosts |= {name: report.as_json() for name, report in reports.items()}
        shared.print_hosts({name: hosts[name] for name in planned})
    elif gke:
        configs = dict.fromkeys(node_system_config(report.plan) for report in reports.values())
        click.echo("---\n".join(configs), nl=False)
    else:
        for name, report in reports.items():
            report.show(console(), name)
    return _report(errors)


@click.command()
@click.argument("inventory")
@shared.limit_option
@shared.folder_option("--out", required=True, help="Where to save them.")
@shared.timeout_option
def capture(inventory: str, limit: Sequence[str], out: Path, timeout_s: int) -> int:
    """Save each node's hardware, for `plan --machine` and `compare`."""
    remotes = shared.connect(inventory, limit, timeout_s)
    from nodetune.fleet.parallel import each

    def save(remote: "Remote") -> None:
        path = out / f"{shared.file_name(remote.name)}.tar.gz"
        hardware = remote.call(live.hardware)
        try:
            traits = sources.read_host(remote)
        except NodetuneError as error:
            traits = {}
            lacks = f"only its layout is saved: {error}"
        else:
            lacks = traits.get(UNREAD, "")
        shared.save(path, captures.pack(hardware, traits))
        console().print(plain(path))
        if lacks:
            raise NodetuneError(lacks)

    return _report({name: error for name, error in each(remotes, save).items() if error})


def _plan_saved(path: Path, profile_file: Path | None, out: Path | None) -> Planned:
    profile = loading.load(profile_file) or Profile()
    name, node = captures.machine_name(path), Platform(captures.load_machine(path))
    try:
        kernel_args.require_no_conflicts(node.machine, profile)
        planned = make_plan(node.machine, profile)
    except InputError as error:
        source = f"{path} with {profile_file}" if profile_file else path
        raise InputError(f"{source}: {error}") from None
    _write_files(out, name, node, planned)
    return {name: PlanReport.of(node, planned, [])}


def _plan_hosts(remotes: "list[Remote]", profile: Path | None, out: Path | None) -> Planned:
    from nodetune.fleet.parallel import each

    configs = {remote.name: HostConfig.of(remote.host, profile) for remote in remotes}

    def plan_host(remote: "Remote") -> PlanReport:
        node = remote.snapshot(configs[remote.name].profile)
        planned = configs[remote.name].plan(node)
        _write_files(out, remote.name, node, planned)
        if not node.snapshot.facts["root"]:
            return PlanReport.of(node, planned, ["preflight was not run, since it needs root"])
        consent = configs[remote.name].allow_no_fallback
        problems = preflight.problems(node, DesiredState(planned, allow_no_fallback=consent))
        refusals = [f"apply would refuse: {problem}" for problem in problems]
        return PlanReport.of(node, planned, refusals + _gpu_warnings(remote, node))

    return each(remotes, plan_host, progress=shared.progress)


def _gpu_warnings(remote: "Remote", node: Platform) -> list[str]:
    if not (addresses := faults.nvidia_addresses(node.machine, node.snapshot)):
        return []
    return faults.faults(addresses, HealthReport.read(remote.call(examination.examine)))


def _write_files(out: Path | None, name: str, node: Platform, planned: Plan) -> None:
    if out:
        folder = out / shared.file_name(name)
        for path, text in installed_files(node, planned).items():
            # The kubelet's folder comes from the node, and must not lead out of ours.
            parts = [part for part in path.split("/") if part != ".."]
            shared.save(folder.joinpath(*parts), text.encode())
        shared.progress(f"Wrote the files for {name} under {folder}")


def _report(errors: dict[str, NodetuneError]) -> int:
    shared.print_errors(errors)
    return worst([error.exit_status for error in errors.values()])
