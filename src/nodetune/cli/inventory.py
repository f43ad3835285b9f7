"""`nodetune inventory`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from nodetune.cli import late, shared
from nodetune.fleet.ansible import conversion
from nodetune.fleet.groups import first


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
        click.echo(late.cluster_inventory.as_python(**options, say=shared.progress))
        return
    source_of = click.get_current_context().get_parameter_source
    if given := [name for name in options if source_of(name) is ParameterSource.COMMANDLINE]:
        raise click.UsageError(f"--{given[0]} is for a cluster, not for --ansible")
    converted = conversion.read(ansible)
    for warning, hosts in converted.warnings.items():
        shared.progress(f"Warning: {first(hosts, most=3)}: {warning}")
    click.echo(converted.as_python())
