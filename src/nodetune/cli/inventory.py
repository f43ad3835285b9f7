"""`nodetune inventory`."""

from pathlib import Path

import click

from nodetune.cli import shared
from nodetune.errors import InputError


@click.command()
@shared.kubeconfig_option
@shared.context_option
@click.option(
    "--selector", "-l", metavar="LABELS", default="", help="Only Nodes with these labels."
)
@click.option(
    "--address",
    type=click.Choice(["InternalIP", "ExternalIP", "Hostname"], case_sensitive=False),
    default="InternalIP",
    show_default=True,
    help="Which of a Node's addresses to connect to.",
)
@click.option("--user", metavar="NAME", help="The SSH user.")
def inventory(
    kubeconfig: Path | None, context: str | None, selector: str, address: str, user: str | None
) -> int:
    """Print a pyinfra inventory of a cluster's Linux nodes."""
    from nodetune.deploy import fleet  # noqa: F401  (it must patch the process before TLS loads)
    from nodetune.rollout.cluster import Cluster

    groups: dict[str, list[str]] = {"gpu_nodes": [], "cpu_nodes": []}
    for member in Cluster(kubeconfig, context).members(selector):
        if member.identity.get("operatingSystem") == "windows":
            continue
        if address not in member.addresses:
            raise InputError(f"the Node {member.name} has no {address}", hint="see --address")
        data = {"ssh_hostname": member.addresses[address], "_sudo": True}
        entry = (member.name, data | ({"ssh_user": user} if user else {}))
        groups["gpu_nodes" if member.gpus else "cpu_nodes"].append(f"    {entry!r},\n")
    if not any(groups.values()):
        raise InputError(f"the cluster has no Linux node{selector and ' with '}{selector}")
    click.echo("\n".join(f"{name} = [\n{''.join(rows)}]" for name, rows in groups.items() if rows))
    return 0
