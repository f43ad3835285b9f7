"""`nodetune apply` and `nodetune rollback`."""

import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodetune.cli import late, shared
from nodetune.cli.change.report import checks_line, next_step, show_outcomes, show_warnings
from nodetune.cli.shared import choice_option, number_option
from nodetune.cli.terminal import console, plain
from nodetune.fleet import interrupt
from nodetune.fleet.groups import count
from nodetune.fleet.outcome import worst
from nodetune.fleet.rollout.options import Options
from nodetune.model.errors import InputError, NodetuneError

if TYPE_CHECKING:
    from nodetune.fleet.rollout.batches import Rollout

_OPTIONS = [
    click.argument("inventory"),
    shared.limit_option,
    click.option("--dry", is_flag=True, help="Show the changes and their cost; make none."),
    click.option("--diff", is_flag=True, help="List every change and host, with the files' diffs."),
    click.option("--reboot", is_flag=True, help="Drain and reboot the nodes that need it."),
    number_option("--reboot-timeout", 900, "SECONDS", "How long a node may take to come back."),
    number_option("--max-unavailable", 1, "N", "How many nodes change at once, after the first."),
    shared.kubeconfig_option,
    shared.context_option,
    click.option("--drain/--no-drain", default=True, help="Cordon and drain nodes of a cluster."),
    number_option("--drain-timeout", 600, "SECONDS", "How long a node's pods may take to leave."),
    choice_option("--gpu-pods", ["defer", "wait", "evict"], "What to do where GPU work runs."),
    number_option("--gpu-timeout", 86400, "SECONDS", "How long to wait for a node's GPU pods."),
    click.option("--evict-unmanaged", is_flag=True, help="Also evict pods with no controller."),
    click.option(
        "--delete-emptydir-data", is_flag=True, help="Also evict pods with data in an emptyDir."
    ),
    click.option("--yes", "-y", is_flag=True, help="Do not ask before changing nodes."),
    click.option("--allow-local", is_flag=True, help="Allow changes to this machine itself."),
    shared.timeout_option,
    shared.json_option,
]


def _with_options(command: Callable[..., int]) -> Callable[..., int]:
    return reduce(lambda decorated, option: option(decorated), reversed(_OPTIONS), command)


@click.command()
@shared.profile_option
@shared.checks_option
@click.option("--gate-hardware", is_flag=True, help="Also stop for a faulty GPU or data path.")
@click.option(
    "--allow-no-fallback", is_flag=True, help="Change kernel arguments that can get no trial boot."
)
@_with_options
def apply(
    profile: Path | None,
    site_folder: Path | None,
    gate_hardware: bool,
    allow_no_fallback: bool,
    **options: Any,
) -> int:
    """Tune nodes to their plan, then run the quick checks on those that changed."""
    tuning = partial(
        late.gated.tuning,
        profile=profile,
        site_folder=site_folder,
        gate_hardware=gate_hardware,
        allow_no_fallback=allow_no_fallback,
    )
    return _change(tuning, **options)


@click.command()
@_with_options
def rollback(**options: Any) -> int:
    """Undo everything that apply did."""
    return _change(late.gated.rollback, **options)


def _change(
    make_rollout: "Callable[..., Rollout]",
    *,
    inventory: str,
    limit: Sequence[str],
    timeout_s: int,
    dry: bool,
    yes: bool,
    allow_local: bool,
    as_json: bool,
    **allowed: Any,
) -> int:
    options = Options(**allowed)
    fleet = shared.connect(inventory, limit, timeout_s, options.kubeconfig, options.context)
    rollout = make_rollout(fleet.remotes, options, fleet.progress, allow_local=allow_local or dry)
    rollout.survey()
    if not dry:
        _run(rollout, options, ask=not yes)
    outcomes, others = rollout.outcomes(), rollout.other_cordons()
    if as_json:
        shared.print_hosts({name: outcome.as_json(dry=dry) for name, outcome in outcomes.items()})
        if others:
            shared.progress(f"Still cordoned by an earlier run: {', '.join(others)}")
    else:
        out = console()
        show_outcomes(out, outcomes, dry=dry, diffs=options.diff, other_cordons=others)
        out.print()
        if not dry:
            out.print(checks_line(outcomes))
        where = [inventory, *(word for pattern in limit for word in ("--limit", pattern))]
        out.print(plain(f"Next: {next_step(list(outcomes.values()), options, where, dry=dry)}"))
    return worst([outcome.exit_status(dry=dry) for outcome in outcomes.values()])


def _run(rollout: "Rollout", options: Options, *, ask: bool) -> None:
    try:
        if interrupt.requested.is_set():
            raise click.Abort
        if ask:
            _ask(rollout, options)
        else:
            show_warnings(console(stderr=True), rollout.outcomes())
        rollout.run()
    except (KeyboardInterrupt, click.Abort):
        interrupt.requested.set()
    if interrupt.requested.is_set():
        rollout.stop("the run was interrupted")


def _ask(rollout: "Rollout", options: Options) -> None:
    hosts = [host for host in rollout.hosts.values() if host.is_due]
    if not hosts:
        return
    if not sys.stdin.isatty():
        raise InputError("there is no terminal to confirm the changes on", hint="pass --yes")
    out, others = console(stderr=True), rollout.other_cordons()
    show_outcomes(out, rollout.outcomes(), dry=True, diffs=options.diff, other_cordons=others)
    drains = [host.drain is not None for host in hosts if host.disrupts]
    costs = {"draining {}": drains.count(True), "rebooting {} without a drain": drains.count(False)}
    said = "".join(f", {cost.format(number)}" for cost, number in costs.items() if number)
    if not click.confirm(f"\nChange {count(len(hosts), 'host')}{said}?", err=True):
        raise NodetuneError("nothing was changed")
