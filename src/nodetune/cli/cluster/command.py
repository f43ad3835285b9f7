"""`nodetune cluster`."""

import logging
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from nodetune.cli import outputs, shared, values
from nodetune.cli.cluster.report import chart, figures_table, show_pods
from nodetune.cli.shared import file_option
from nodetune.cli.terminal import console
from nodetune.cluster import manifests as objects
from nodetune.cluster import serve as serving
from nodetune.cluster.check import pods_file
from nodetune.cluster.extender import placement
from nodetune.cluster.http import ServerConfig
from nodetune.cluster.scale import queueing, scaling
from nodetune.cluster.scale import replay as replaying
from nodetune.cluster.source_settings import SourceSettings
from nodetune.files.text_files import read_text
from nodetune.kube.client import connect
from nodetune.model import documents
from nodetune.model.profile import Gpus, Profile
from nodetune.profiles import loading

_namespace = click.option(
    "--namespace", default=objects.NAMESPACE, show_default=True, help="Where its own objects are."
)
_evict = click.option("--evict", is_flag=True, help="Reclaim for real. Without it, a dry run.")


@click.group()
def cluster() -> None:
    """Reclaim idle GPUs, place pods by use, scale, and check that pods can be scheduled."""


@cluster.command()
@shared.kubeconfig_option
@shared.context_option
@_namespace
@_evict
@shared.number_option("--cooldown", 120, "SECONDS", "The least time between two reclaims.")
@click.option(
    "--scheme",
    type=click.Choice(placement.SCHEMES, case_sensitive=False),
    default=placement.CORRELATION,
    show_default=True,
    help="How pods are placed on shared GPUs.",
)
@click.option("--hpa", is_flag=True, help="Admit the API server, which asks for the HPA.")
@shared.number_option("--interval", 15, "SECONDS", "How often to fetch samples and look for work.")
@shared.number_option("--node-port", Gpus.port, "PORT", "That of the nodes' samplers.")
@file_option("--node-ca", help="Reach the nodes over TLS only, and trust this CA.")
@click.option(
    "--node-server-name", metavar="NAME", help="In their certificates. Default: each InternalIP."
)
@shared.number_option(
    "--queue-wait", queueing.WAIT_S, "SECONDS", "Scale so that 95% of requests queue for less."
)
@click.option("--prometheus", metavar="URL", help="Read dcgm-exporter's samples there instead.")
@shared.number_option("--scrape-interval", 30, "SECONDS", "How often Prometheus scrapes it.")
@file_option("--source-token-file", help="The bearer token for the nodes, or for Prometheus.")
@click.option("--address", default="127.0.0.1", show_default=True, help="Where to listen.")
@click.option("--port", type=click.IntRange(1, 65535), default=objects.PORT, show_default=True)
@file_option("--tls-cert", help="Needed beyond loopback.")
@file_option("--tls-key", help="Its key.")
@file_option("--token-file", help="Admit clients that send this bearer token.")
@file_option(
    "--client-ca", help="Admit clients with a certificate from this CA, in one of the names."
)
@click.option("--client-name", multiple=True, metavar="NAME", help="Beside system:kube-scheduler.")
def serve(
    kubeconfig: Path | None,
    context: str | None,
    hpa: bool,
    node_port: int,
    node_ca: Path | None,
    node_server_name: str | None,
    prometheus: str | None,
    scrape_interval: int,
    source_token_file: Path | None,
    client_ca: Path | None,
    client_name: Sequence[str],
    **options: Any,
) -> None:
    """Run the reclaimer, the scheduler extender and the scale signal."""
    logging.basicConfig(format="%(asctime)s %(message)s", stream=sys.stderr)
    logging.getLogger("nodetune").setLevel(logging.INFO)
    # As a container's first process, it would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    config = ServerConfig(
        **{k: options.pop(k) for k in ("address", "port", "token_file", "tls_cert", "tls_key")},
        client_cas=(read_text(client_ca),) if client_ca else (),
        client_names=frozenset(["system:kube-scheduler", *client_name]),
    )
    if node_ca and prometheus:
        raise click.UsageError("--node-ca is for the nodes' samples, which --prometheus replaces")
    if node_server_name and not node_ca:
        raise click.UsageError("--node-server-name needs --node-ca")
    source = SourceSettings(
        node_port, node_ca, node_server_name, prometheus, scrape_interval, source_token_file
    ).open()
    client = connect(kubeconfig, context)
    config = serving.with_aggregator(client, config) if hpa else config
    serving.serve(client, source, config, **options)


@cluster.command()
@click.argument("pods", type=shared.PATH, metavar="PODS.yaml")
@file_option(
    "--node-groups",
    "groups_files",
    multiple=True,
    required=True,
    help="Cluster-autoscaler node groups, or Karpenter NodePools.",
)
@shared.json_option
def check(pods: Path, groups_files: Sequence[Path], as_json: bool) -> int:
    """Say whether each pod can ever be scheduled, and why not."""
    found = pods_file.check(pods, groups_files)
    if as_json:
        listed = {name: finding._asdict() for name, finding in found.pods.items()}
        click.echo(documents.dump({"pods": listed, "warnings": found.warnings}), nl=False)
    else:
        show_pods(console(), found)
    return 0 if found.all_fit else 1


@cluster.command()
@click.argument("trace", type=shared.PATH, metavar="TRACE.csv")
@shared.number_option("--replicas", 4, "N", "How many there are at the start.")
@shared.number_option("--max-replicas", 64, "N", "How many there can be.")
@shared.number_option("--cold-start", 240, "SECONDS", "How long a new one takes to be ready.")
@click.option(
    "--request-seconds",
    type=values.Number(1e-6, 86400),
    metavar="SECONDS",
    help="A request's GPU time. Default: what keeps the first replicas half busy.",
)
@shared.output_option("--chart", "chart_file", help="Write an SVG chart.")
@shared.json_option
def replay(
    trace: Path,
    replicas: int,
    max_replicas: int,
    cold_start: int,
    request_seconds: float | None,
    chart_file: Path | None,
    as_json: bool,
) -> None:
    """Simulate a utilization or request trace under our scale signal and the naive rule."""
    if replicas > max_replicas:
        raise click.UsageError("--replicas is over --max-replicas")
    demand = replaying.read_demand(trace, replicas, request_seconds, partial(click.echo, err=True))
    runs = replaying.simulate_both(demand, replicas, max_replicas, cold_start)
    figures = {name: run.figures for name, run in runs.items()}
    if chart_file:
        counts = {name: (run.asked, run.ready) for name, run in runs.items()}
        outputs.save(chart_file, chart(demand, counts, scaling.STEP_S).encode())
    if as_json:
        click.echo(documents.dump({"rules": figures}), nl=False)
    else:
        console().print(figures_table(figures))


@cluster.command()
@click.option("--image", required=True, help="One that has nodetune installed.")
@_namespace
@_evict
@file_option("--hpa-ca", help="Serve the HPA's metrics API, with a certificate from this CA.")
@file_option("--node-ca", help="The nodes' CA. Default: the Secret's node-ca.crt.")
@click.argument("serve_args", nargs=-1, metavar="[-- SERVE OPTIONS]")
@click.option("--tuner", is_flag=True, help="Print a DaemonSet that tunes labelled nodes instead.")
@file_option("--profile", "profile_files", multiple=True, help="One for the tuner's ConfigMap.")
def manifests(tuner: bool, profile_files: Sequence[Path], **options: Any) -> None:
    """Print the objects that run `serve` or the tuner, with the least permissions they need."""
    asked = objects.Installation(**options)
    if not tuner:
        if profile_files:
            raise click.UsageError("--profile needs --tuner")
        click.echo(objects.render(asked), nl=False)
        return
    if asked.evict or asked.hpa_ca or asked.node_ca or asked.serve_args:
        raise click.UsageError("--tuner takes only --image, --namespace and --profile")
    source = click.get_current_context().get_parameter_source("namespace")
    namespace = objects.TUNER_NAMESPACE if source is ParameterSource.DEFAULT else asked.namespace
    click.echo(objects.tuner(asked.image, namespace, profile_files), nl=False)


@cluster.command("tier-policy")
@click.option("--critical", multiple=True, metavar="CLASS", help="Its pods are critical.")
@click.option(
    "--normal", multiple=True, metavar="CLASS", help="Its pods are normal, even with a GPU."
)
@click.option("--batch", multiple=True, metavar="CLASS", help="Its pods are batch.")
@shared.profile_option
@click.option(
    "--api-version", type=click.Choice(["v1beta1", "v1"]), default="v1beta1", show_default=True
)
def tier_policy(profile: Path | None, api_version: str, **classes: Sequence[str]) -> None:
    """Print an admission policy that labels pods with a tier, by their PriorityClass."""
    pairs = {
        (name.strip(), tier)
        for tier, given in classes.items()
        for g in given
        for name in g.split(",")
    }
    if not pairs or len(dict(pairs)) < len(pairs):
        raise click.UsageError("name each class once, with --critical, --normal or --batch")
    label = (loading.load(profile) or Profile()).tiers.label
    click.echo(objects.tier_policy(dict(sorted(pairs)), label, api_version), nl=False)
