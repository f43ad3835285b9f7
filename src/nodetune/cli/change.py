"""`nodetune apply` and `nodetune rollback`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodetune.cli import shared
from nodetune.deploy.intent import Intent
from nodetune.errors import InputError, NodetuneError
from nodetune.knobs import Step
from nodetune.model.platform import Platform
from nodetune.report.outcome import worst
from nodetune.report.text import console

if TYPE_CHECKING:
    from nodetune.deploy.remote import Remote
    from nodetune.rollout import Rollout

_POSITIVE = click.IntRange(min=1)
_OPTIONS = [
    click.argument("inventory"),
    shared.limit_option,
    click.option("--dry", is_flag=True, help="Show the changes and their cost; make none."),
    click.option("--reboot", is_flag=True, help="Reboot nodes that need it and run no GPU pod."),
    click.option(
        "--reboot-timeout",
        type=_POSITIVE,
        default=900,
        metavar="SECONDS",
        show_default=True,
        help="How long a node may take to come back.",
    ),
    click.option(
        "--max-unavailable",
        type=_POSITIVE,
        default=1,
        metavar="N",
        show_default=True,
        help="How many nodes to change at once.",
    ),
    click.option("--yes", "-y", is_flag=True, help="Do not ask before changing nodes."),
    click.option("--allow-local", is_flag=True, help="Allow changes to this machine itself."),
    shared.json_option,
]


def _with_options(command: Callable[..., int]) -> Callable[..., int]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.command()
@shared.profile_option
@_with_options
def apply(**options: Any) -> int:
    """Tune nodes to their plan, then run the quick checks on those that changed."""
    return _change(Intent.tuning, _pass_quick_checks, **options)


@click.command()
@_with_options
def rollback(**options: Any) -> int:
    """Undo everything that apply did."""
    return _change(Intent.rollback, _have_healthy_kubelet, profile=None, **options)


def _change(
    steps: Callable[[Intent, Platform], list[Step]],
    confirm: "Callable[[Remote], None]",
    *,
    inventory: str,
    limit: Sequence[str],
    profile: Path | None,
    dry: bool,
    reboot: bool,
    reboot_timeout: int,
    max_unavailable: int,
    yes: bool,
    allow_local: bool,
    as_json: bool,
) -> int:
    remotes = shared.connect(inventory, limit)
    from nodetune.rollout import Rollout

    intents = {remote.name: Intent.of(remote.host, profile) for remote in remotes}

    def steps_for(remote: "Remote", node: Platform) -> list[Step]:
        intent = intents[remote.name]
        replace(intent, allow_local=intent.allow_local or allow_local or dry).require_remote(node)
        return steps(intent, node)

    rollout = Rollout(steps_for, shared.progress, confirm, reboot, reboot_timeout, max_unavailable)
    rollout.survey(remotes)
    if not dry:
        if not yes:
            _ask(rollout)
        rollout.run(remotes)
    if as_json:
        shared.print_hosts({name: o.as_json(dry=dry) for name, o in rollout.outcomes.items()})
    else:
        for name, outcome in rollout.outcomes.items():
            outcome.show(console(), name, dry=dry, diffs=dry)
    return worst([outcome.exit_status(dry=dry) for outcome in rollout.outcomes.values()])


def _ask(rollout: "Rollout") -> None:
    hosts = [name for name in rollout.outcomes if rollout.has_work(name)]
    if not hosts:
        return
    if not sys.stdin.isatty():
        raise InputError("there is no terminal to confirm the changes on", hint="pass --yes")
    for name in hosts:
        rollout.outcomes[name].show(console(stderr=True), name, dry=True)
    rebooting = ", rebooting them without a drain where needed" if rollout.reboot else ""
    if not click.confirm(f"Change {len(hosts)} host(s){rebooting}?", err=True):
        raise NodetuneError("nothing was changed")


def _pass_quick_checks(remote: "Remote") -> None:
    _require_checks(remote, "-m", "not workload")


def _have_healthy_kubelet(remote: "Remote") -> None:
    _require_checks(remote, "-k", "kubelet_is_healthy")


def _require_checks(remote: "Remote", *selection: str) -> None:
    from nodetune.checking import runner

    shared.progress(f"{remote.name}: checking")
    checks = runner.verify(remote, None, ["--quick", *selection])["checks"]
    if failed := [f"{c['id']}: {c['detail']}" for c in checks if c["status"] == "fail"]:
        raise NodetuneError(
            "changed, but then checks failed:" + "".join(f"\n- {f}" for f in failed)
        )
