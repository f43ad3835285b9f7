"""`nodetune monitoring`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from nodetune.cli import outputs, shared
from nodetune.model.profile import Profile
from nodetune.monitoring.generation import Monitoring
from nodetune.profiles import loading


@click.command()
@shared.folder_option("--out", required=True, help="Where to write them.")
@shared.profile_option
@click.option(
    "--target", "targets", multiple=True, metavar="NAME[=ADDRESS]", help="In place of discovery."
)
@click.option("--selector", "-l", metavar="LABELS", default="", help="Only Nodes with the labels.")
@click.option("--namespace", default="monitoring", show_default=True, help="The operator's.")
@click.option(
    "--label", "labels", multiple=True, metavar="KEY=VALUE", help="For the operator's objects."
)
def monitoring(
    out: Path,
    profile: Path | None,
    targets: Sequence[str],
    selector: str,
    namespace: str,
    labels: Sequence[str],
) -> None:
    """Write a Grafana dashboard, and Prometheus's alert rules and scrape configuration."""
    if targets and selector:
        raise click.UsageError("give --target or --selector, not both")
    if any("=" not in label for label in labels):
        raise click.UsageError("--label takes KEY=VALUE")
    pairs = dict(label.split("=", 1) for label in labels)
    settings = loading.load(profile) or Profile()
    asked = Monitoring(settings, out / "secrets", targets, selector, namespace, pairs)
    for name in asked.file_names():
        outputs.require_apart(out / name, [profile] if profile else [])
    for name, text in asked.generate().items():
        outputs.save(out / name, text.encode())

    def at(name: str) -> str:
        return shlex.quote(str(out / name))

    click.echo(
        f"Wrote the files in {out}. Next:\n"
        f"1. Add {at('metrics.toml')} to the nodes' profile, and apply it.\n"
        f"2. Give Prometheus {at('prometheus.yml')}, and Grafana {at('dashboard.json')}.\n"
        f"   With the operator: kubectl apply -f {at('secrets/secret.yaml')} "
        f"-f {at('operator.yaml')}"
    )
