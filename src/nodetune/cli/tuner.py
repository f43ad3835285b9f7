"""`nodetune tuner`."""

from pathlib import Path

import click

from nodetune.cli import late, shared
from nodetune.fleet.connectors.addressing import PREFIX


@click.command(hidden=True)
@click.option("--node", "name", required=True, metavar="NAME", help="This pod's Node.")
@shared.folder_option("--profiles", "folder", required=True, help="Where the ConfigMap is.")
def tuner(name: str, folder: Path) -> None:
    """Tune the node that this pod is on. `cluster manifests --tuner` runs it."""
    [remote] = shared.connect(f"{PREFIX}{name}", ()).remotes
    late.gated.own_tuner(remote, name, folder, shared.progress).run()
