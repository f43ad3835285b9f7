"""`nodetune inventory`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from nodetune.cli import shared
from nodetune.fleet.ansible import conversion
from nodetune.fleet.groups import first
from nodetune.model.errors import InputError
from nodetune.model.node_labels import CONTROL_PLANE_LABEL, is_unasked_control_plane


@click.command()
@shared.kubeconfig_option
@shared.context_option
@click.option("--selector", "-l", metavar="LABELS", default="", help="Only Nodes with the labels.")
@shared.choice_option("--address", ["InternalIP", "ExternalIP", "Hostname"], "Which to connect to.")
@click.option("--user", metavar="NAME", help="The SSH user.")
@shared.file_option("--ansible", help="Convert this Ansible inventory instead.")
def inventory(ansible: Path | None, **options: Any) -> None:
    """Print a pyinfra inventory, of a cluster's Linux workers or from Ansible's."""
    if ansible is None:
        _from_cluster(**options)
        return
    source_of = click.get_current_context().get_parameter_source
    if given := [name for name in options if source_of(name) is ParameterSource.COMMANDLINE]:
        raise click.UsageError(f"--{given[0]} is for a cluster, not for --ansible")
    converted = conversion.read(ansible)
    for warning, hosts in converted.warnings.items():
        shared.progress(f"Warning: {first(hosts, most=3)}: {warning}")
    click.echo(converted.as_python())


def _from_cluster(
    kubeconfig: Path | None, context: str | None, selector: str, address: str, user: str | None
) -> None:
    from nodetune.fleet import pyinfra_inventory  # noqa: F401  (it must patch the process before TLS loads)
    from nodetune.fleet.rollout.cluster import Cluster

    groups: dict[str, list[str]] = {"gpu_nodes": [], "cpu_nodes": []}
    control_plane = []
    for cluster_node in Cluster(kubeconfig, context).nodes(selector):
        if cluster_node.identity.get("operatingSystem") == "windows":
            continue
        if is_unasked_control_plane(cluster_node.labels, selector):
            control_plane.append(cluster_node.name)
            continue
        if address not in cluster_node.addresses:
            raise InputError(f"the Node {cluster_node.name} has no {address}", hint="see --address")
        data = {"ssh_hostname": cluster_node.addresses[address], "_sudo": True}
        entry = (cluster_node.name, data | ({"ssh_user": user} if user else {}))
        groups["gpu_nodes" if cluster_node.gpus else "cpu_nodes"].append(f"    {entry!r},\n")
    if control_plane:
        shared.progress(
            f"Left out the control plane: {first(control_plane, most=5)}. "
            f"To list it, pass --selector {CONTROL_PLANE_LABEL}"
        )
    if not any(groups.values()):
        selected = f" with {selector}" if selector else ""
        raise InputError(f"the cluster has no Linux worker{selected}")
    click.echo("\n".join(f"{name} = [\n{''.join(rows)}]" for name, rows in groups.items() if rows))
