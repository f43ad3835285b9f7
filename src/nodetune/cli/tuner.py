"""`nodetune tuner`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from nodetune.cli import shared
from nodetune.cli.change import command
from nodetune.fleet.connectors.addressing import PREFIX
from nodetune.fleet.host_config import HostConfig
from nodetune.fleet.outcome import Outcome
from nodetune.model import paths
from nodetune.model.profile import Profile
from nodetune.node.platform import Platform
from nodetune.node.tiers.agent.status_file import AgentStatus

if TYPE_CHECKING:
    from nodetune.fleet.remote import Remote
    from nodetune.fleet.rollout.cluster import Cluster
    from nodetune.fleet.rollout.tuner import Tuner


@click.command(hidden=True)
@click.option("--node", "name", required=True, metavar="NAME", help="This pod's Node.")
@shared.folder_option("--profiles", "folder", required=True, help="Where the ConfigMap is.")
def tuner(name: str, folder: Path) -> None:
    """Tune the node that this pod is on. `cluster manifests --tuner` runs it."""
    [remote] = shared.connect(f"{PREFIX}{name}", ())
    from nodetune.fleet.connectors.own_node import OwnNode
    from nodetune.fleet.rollout.cluster import Cluster

    remote.host.connector.route = OwnNode()  # type: ignore[attr-defined]
    tuner_of(remote, Cluster(None, None), name, folder).run()


def tuner_of(remote: "Remote", cluster: "Cluster", name: str, folder: Path) -> "Tuner":
    """Return the tuner of the Node `name`, whose host `remote` reaches."""
    from nodetune.checking import runner
    from nodetune.fleet.rollout.batches import Rollout
    from nodetune.fleet.rollout.host import Host
    from nodetune.fleet.rollout.options import Options
    from nodetune.fleet.rollout.tuner import Tuner

    options = Options(drain=False)

    def converge(profile: Profile | None) -> Outcome:
        config = HostConfig(profile, allow_restarts=False, allow_local=True, defers_arguments=True)
        steps = HostConfig.tuning if profile else HostConfig.rollback
        gate = command.QUICK_CHECKS if profile else command.KUBELET_CHECK
        host = Host(
            remote,
            config,
            steps,
            lambda remote, **scope: list(runner.verify(remote, None, gate, **scope)["checks"]),
            options,
            shared.progress,
        )
        rollout = Rollout([host], options, shared.progress)
        rollout.survey()
        rollout.run()
        return host.outcome

    def read_node() -> Platform:
        try:
            return remote.snapshot()
        finally:
            remote.close()

    def agent_is_attached() -> bool:
        node = read_node()
        status = AgentStatus.load(node.snapshot.files.get(paths.AGENT_STATUS, ""))
        return bool(node.is_running(paths.AGENT_UNIT) and status and status.attached)

    return Tuner(
        cluster,
        name,
        folder,
        converge,
        lambda: read_node().work,
        agent_is_attached,
        shared.progress,
    )
