"""`nodetune tuner`."""

from pathlib import Path

import click

from nodetune.cli import change, shared
from nodetune.connectors import PREFIX
from nodetune.deploy.host_config import HostConfig
from nodetune.model import paths
from nodetune.node.agent.status_file import AgentStatus
from nodetune.report.outcome import Outcome


@click.command(hidden=True)
@click.option("--node", "name", required=True, metavar="NAME", help="This pod's Node.")
@shared.folder_option("--profiles", "folder", required=True, help="Where the ConfigMap is.")
def tuner(name: str, folder: Path) -> None:
    """Tune the node that this pod is on. `cluster manifests --tuner` runs it."""
    [remote] = shared.connect(f"{PREFIX}{name}", ())
    from nodetune.checking import runner
    from nodetune.connectors.own_node import OwnNode
    from nodetune.rollout import Rollout
    from nodetune.rollout.cluster import Cluster
    from nodetune.rollout.host import Host
    from nodetune.rollout.options import Options
    from nodetune.rollout.tuner import Tuner, Wanted

    remote.host.connector.route = OwnNode()  # type: ignore[attr-defined]
    options = Options(drain=False)

    def converge(wanted: Wanted) -> Outcome:
        config = HostConfig(
            wanted.profile, allow_restarts=False, allow_local=True, drained=wanted.drained
        )
        steps = HostConfig.tuning if wanted.profile else HostConfig.rollback
        gate = change.QUICK_CHECKS if wanted.profile else change.KUBELET_CHECK
        host = Host(
            remote,
            config,
            steps,
            lambda remote: list(runner.verify(remote, None, gate)["checks"]),
            options,
            shared.progress,
        )
        rollout = Rollout([host], options, shared.progress)
        rollout.survey()
        rollout.run()
        return host.outcome

    def agent_is_attached() -> bool:
        try:
            node = remote.snapshot()
        finally:
            remote.close()
        status = AgentStatus.load(node.snapshot.files.get(paths.AGENT_STATUS, ""))
        return bool(node.is_running(paths.AGENT_UNIT) and status and status.attached)

    Tuner(Cluster(None, None), name, folder, converge, agent_is_attached, shared.progress).run()
