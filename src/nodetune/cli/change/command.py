"""`nodetune apply` and `nodetune rollback`."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodetune.cli import shared
from nodetune.cli.change.report import checks_line, show_outcomes, show_warnings
from nodetune.cli.shared import choice_option, number_option
from nodetune.cli.terminal import console, plain
from nodetune.fleet import interrupt
from nodetune.fleet.connectors.addressing import CONTEXT_VARIABLE
from nodetune.fleet.groups import count
from nodetune.fleet.host_config import HostConfig
from nodetune.fleet.outcome import Outcome, worst
from nodetune.model.errors import InputError, NodetuneError
from nodetune.node.apply.scheduling import Step
from nodetune.node.platform import Platform

if TYPE_CHECKING:
    from nodetune.fleet.remote import Remote
    from nodetune.fleet.rollout.batches import Rollout
    from nodetune.fleet.rollout.options import Options

# pytest's options for each gate. A node may be tuned before it has a GPU driver, and no apply fixes
# a narrow link.
QUICK_CHECKS = ["--quick", "-m", "not workload and not gpu"]
_WITH_HARDWARE = ["--quick", "-m", "not workload"]
_SITE_CHECKS = ["--nodetune-quick", "-m", "not workload"]
KUBELET_CHECK = ["--quick", "-k", "kubelet_is_healthy"]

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
def apply(gate_hardware: bool, **options: Any) -> int:
    """Tune nodes to their plan, then run the quick checks on those that changed."""
    return _change(HostConfig.tuning, _WITH_HARDWARE if gate_hardware else QUICK_CHECKS, **options)


@click.command()
@_with_options
def rollback(**options: Any) -> int:
    """Undo everything that apply did."""
    return _change(HostConfig.rollback, KUBELET_CHECK, profile=None, **options)


def _change(
    steps: Callable[[HostConfig, Platform], list[Step]],
    gate: list[str],
    *,
    inventory: str,
    limit: Sequence[str],
    profile: Path | None,
    timeout_s: int,
    dry: bool,
    yes: bool,
    allow_local: bool,
    as_json: bool,
    site_folder: Path | None = None,
    allow_no_fallback: bool = False,
    **allowed: Any,
) -> int:
    # The cluster that is drained must be the one whose nodes are reached.
    if allowed["kubeconfig"]:
        os.environ["KUBECONFIG"] = str(allowed["kubeconfig"])
    if allowed["context"]:
        os.environ[CONTEXT_VARIABLE] = allowed["context"]
    remotes = shared.connect(inventory, limit, timeout_s)
    from nodetune.checking import runner
    from nodetune.fleet.rollout.batches import Rollout
    from nodetune.fleet.rollout.host import Host
    from nodetune.fleet.rollout.options import Options

    site = runner.SiteChecks(site_folder, _SITE_CHECKS) if site_folder else None

    def check(remote: "Remote", **scope: Any) -> list[dict[str, Any]]:
        return list(runner.verify(remote, None, gate, site, **scope)["checks"])

    def steps_for(config: HostConfig, node: Platform) -> list[Step]:
        replace(config, allow_local=config.allow_local or allow_local or dry).require_remote(node)
        return steps(replace(config, allow_no_fallback=True) if allow_no_fallback else config, node)

    options = Options(**allowed)
    hosts = [
        Host(
            remote, HostConfig.of(remote.host, profile), steps_for, check, options, shared.progress
        )
        for remote in remotes
    ]
    rollout = Rollout(hosts, options, shared.progress)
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
        out.print(plain(f"Next: {_next_step(list(outcomes.values()), options, where, dry=dry)}"))
    return worst([outcome.exit_status(dry=dry) for outcome in outcomes.values()])


def _run(rollout: "Rollout", options: "Options", *, ask: bool) -> None:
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


def _ask(rollout: "Rollout", options: "Options") -> None:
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


def _next_step(outcomes: list[Outcome], options: "Options", where: list[str], *, dry: bool) -> str:
    """Return advice on what to do next. `where` is the inventory and its --limit options."""
    states = {outcome.state(dry=dry) for outcome in outcomes}
    lacks_reboot = not options.reboot and any(outcome.needs_reboot for outcome in outcomes)
    if interrupt.requested.is_set():
        return "run the same command again to go on."
    if "failed" in states:
        return "fix what failed, or leave those hosts out with --limit; then run this again."
    if "pending" in states and dry:
        reboot = ", and with --reboot to finish them" if lacks_reboot else ""
        diff = "" if options.diff else " --diff shows each one."
        return f"run this without --dry to make the changes{reboot}.{diff}"
    if "pending" in states and lacks_reboot:
        return "run this again with --reboot, or let the changes wait for the next boot."
    if "pending" in states:
        return "run this again once what holds up the pending changes has gone."
    if "changed" in states and any(outcome.plan_after for outcome in outcomes):
        return f"`nodetune verify {shlex.join(where)}` measures the effect."
    return "nothing is left to do."
