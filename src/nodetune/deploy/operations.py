"""The pyinfra deploys: one fact, then one operation per knob."""

from collections.abc import Callable, Generator, Iterable
from pathlib import Path

from pyinfra import logger
from pyinfra.api import FactBase, StringCommand, deploy, operation
from pyinfra.api.exceptions import DeployError
from pyinfra.context import host as current_host

from nodetune import bundle
from nodetune.deploy.intent import Intent
from nodetune.deploy.remote import EXECUTE, SNAPSHOT, execute_arguments
from nodetune.errors import NodetuneError
from nodetune.knobs import Step
from nodetune.model.changes import Change
from nodetune.model.platform import Platform
from nodetune.model.snapshot import Snapshot


class NodeSnapshot(FactBase[Snapshot]):
    def command(self, sysctls: list[str]) -> str:
        return bundle.command(SNAPSHOT, {"sysctls": sysctls})

    def process(self, output: Iterable[str]) -> Snapshot:
        return Snapshot(**bundle.answer("\n".join(output)))


@operation()
def knob(changes: list[Change]) -> Generator[StringCommand]:
    if changes:
        arguments = bundle.pack(execute_arguments(changes))
        yield StringCommand(bundle.command(EXECUTE, None), _stdin=arguments, _get_pty=False)


@deploy("nodetune")
def tune(profile: str | Path | None = None) -> None:
    """Converges the host and logs what is left pending. It never reboots."""
    _converge(Intent.tuning, None if profile is None else Path(profile))


@deploy("nodetune rollback")
def rollback() -> None:
    """Undoes `tune` and logs what is left pending. It never reboots."""
    _converge(Intent.rollback, None)


def _converge(steps_for: Callable[[Intent, Platform], list[Step]], profile: Path | None) -> None:
    try:
        intent = Intent.of(current_host, profile)
        snapshot = current_host.get_fact(NodeSnapshot, sysctls=intent.sysctls)
        if snapshot is None:  # pyinfra has said why, and has failed the host
            return
        node = Platform(snapshot)
        intent.require_remote(node)
        steps = steps_for(intent, node)
    except NodetuneError as error:
        raise DeployError(f"{current_host.name}: {error}") from None
    for step in steps:
        knob(changes=step.now, name=step.knob.title)
        for change in step.later:
            logger.warning(f"{current_host.print_prefix}pending: {change}")
