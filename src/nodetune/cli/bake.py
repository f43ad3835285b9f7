"""`nodetune bake`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import click

from nodetune.cli import shared
from nodetune.cli.change.report import show_outcomes
from nodetune.cli.terminal import console
from nodetune.fleet import baking
from nodetune.fleet.host_config import HostConfig
from nodetune.fleet.outcome import Outcome, worst
from nodetune.model.changes import Change
from nodetune.model.errors import NodetuneError
from nodetune.model.plan import Plan
from nodetune.node.apply import image as at_rest
from nodetune.node.apply import image_changes
from nodetune.node.apply.reads import reads_for
from nodetune.node.platform import Platform
from nodetune.profiles import loading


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

    def bake_one(
        config: HostConfig,
        plan: Plan,
        found: Platform,
        execute: Callable[[list[Change]], object],
    ) -> Outcome:
        allowed = replace(config, allow_local=config.allow_local or allow_local or dry)
        outcome = Outcome.from_steps(found, baking.baking_steps(allowed, found, plan))
        outcome.notes = image_changes.notes(found, plan)
        if outcome.changes and not dry:
            execute(outcome.changes)
        return outcome

    results: dict[str, Outcome | NodetuneError]
    if inventory:
        remotes = shared.connect(inventory, limit, timeout_s)
        from nodetune.fleet.parallel import each
        from nodetune.fleet.remote import Remote

        configs = {remote.name: HostConfig.of(remote.host, profile) for remote in remotes}
        machines = {remote.name: machine or baking.machine_of(remote.host) for remote in remotes}
        for name, config in configs.items():  # bad input is refused before any host is contacted
            baking.plan_image(config, machines[name])

        def bake_host(remote: Remote) -> Outcome:
            config = configs[remote.name]
            found = Platform(remote.call(at_rest.snapshot, reads_for(config.profile)))
            return bake_one(
                config,
                baking.plan_image(config, machines[remote.name], found),
                found,
                lambda c: remote.call(at_rest.execute, c),
            )

        results = each(remotes, bake_host, progress=shared.progress)
    else:
        name, config = str(root), HostConfig(loading.load(profile), False, False)
        mounted = Platform(at_rest.snapshot(reads_for(config.profile), name))
        plan = baking.plan_image(config, machine, mounted)
        try:
            results = {name: bake_one(config, plan, mounted, lambda c: at_rest.execute(c, name))}
        except NodetuneError as error:
            results = {name: error}
    outcomes = {
        name: Outcome(error=found) if isinstance(found, NodetuneError) else found
        for name, found in results.items()
    }
    if as_json:
        shared.print_hosts({name: outcome.as_json(dry=dry) for name, outcome in outcomes.items()})
    else:
        show_outcomes(console(), outcomes, dry=dry, diffs=dry)
    return worst([outcome.exit_status(dry=dry) for outcome in outcomes.values()])
