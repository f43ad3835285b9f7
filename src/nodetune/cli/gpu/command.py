"""`nodetune gpu`. None of its commands changes a node."""

import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path

import click
from rich.live import Live

from nodetune.cli import late, outputs, shared
from nodetune.cli.gpu import selftest_report
from nodetune.cli.gpu.report import as_document, fleet_view, show_findings
from nodetune.cli.terminal import console, plain
from nodetune.fleet import interrupt
from nodetune.fleet.gpus import diagnosis, selftest
from nodetune.fleet.gpus.sampling import FleetSampler, SampleRequest
from nodetune.model.errors import InputError
from nodetune.model.gpu import Sample
from nodetune.node.gpu.sampler import HISTORY
from nodetune.traces import own_format

_PROMETHEUS_WINDOW_S, _LONGEST_WINDOW_S = 3600, 366 * 86400
_TOP_REQUEST = SampleRequest(history_s=300, visit_s=5, without_pods=False)
_REFRESH_S = 2


@click.group()
def gpu() -> None:
    """Test GPUs, or see what they are doing and why not more."""


@gpu.command()
@click.argument("source", metavar="[INVENTORY | RECORDING]", required=False)
@shared.limit_option
@click.option(
    "--window",
    type=click.IntRange(5, _LONGEST_WINDOW_S),
    metavar="SECONDS",
    help=f"Default: a node's last {diagnosis.WINDOW_S} s, or its next {diagnosis.VISIT_S} s "
    f"where no sampler runs; all of a recording; {_PROMETHEUS_WINDOW_S} s of Prometheus.",
)
@click.option("--prometheus", "url", metavar="URL", help="Read dcgm-exporter's series from it.")
@click.option("--until", metavar="TIME", help="The end of its window, in RFC 3339. Default: now.")
@click.option("--selector", metavar="MATCHERS", help='Only its series with, say, pod="a".')
@shared.file_option("--source-token-file", "token_file", help="A bearer token for it.")
@shared.output_option("--record", help="Save the samples as a trace.")
@shared.timeout_option
@shared.json_option
def diagnose(
    source: str | None,
    limit: Sequence[str],
    window: int | None,
    url: str | None,
    until: str | None,
    selector: str | None,
    token_file: Path | None,
    record: Path | None,
    timeout_s: int,
    as_json: bool,
) -> int:
    """Say what limits each GPU, with the evidence and the next step.

    A RECORDING is a trace, or the output of nvidia-smi, DCGM, Prometheus or Grafana.
    """
    if bool(source) == bool(url):
        raise click.UsageError("give one of an inventory, a recording and --prometheus")
    if source and (until or selector or token_file):
        raise click.UsageError("--until, --selector and --source-token-file need --prometheus")
    write_trace = partial(_write_trace, record) if record else None
    if not source:
        findings = late.prometheus.diagnose(
            url or "",
            window_s=window or _PROMETHEUS_WINDOW_S,
            until_s=_moment(until),
            selector=selector or "",
            token_file=token_file,
            timeout_s=timeout_s,
            write_trace=write_trace,
        )
    elif _is_recording(source):
        findings = late.recordings.diagnose_file(Path(source), window, write_trace)
    elif window and window > HISTORY:
        raise click.UsageError(f"--window is over the {HISTORY} s that a node keeps")
    else:
        findings = diagnosis.diagnose(shared.connect(source, limit, timeout_s), window, write_trace)
        if record and not findings.gpus:
            findings.errors[str(record)] = "there are no samples, so it was not written"
    if as_json:
        click.echo(as_document(findings), nl=False)
    else:
        show_findings(console(), findings)
    return 0 if findings.are_complete else 1


@gpu.command()
@click.argument("inventory")
@shared.limit_option
@click.option("--once", is_flag=True, help="Print one view, as it does without a terminal.")
@shared.timeout_option
def top(inventory: str, limit: Sequence[str], once: bool, timeout_s: int) -> int:
    """Watch every GPU's pod, tier, utilization and verdict."""
    fleet, out = shared.connect(inventory, limit, timeout_s), console()
    sampler = FleetSampler(fleet, _TOP_REQUEST)
    out.soft_wrap = False
    if once or not out.is_terminal:
        samples = sampler.sample()
        out.print(fleet_view(samples))
        return int(bool(samples.errors))
    with Live(plain("Connecting"), console=out, auto_refresh=False) as live:
        try:
            _refresh_until_interrupted(live, sampler)
        finally:
            not_closed = fleet.close()
            shared.print_errors(not_closed)
    return int(bool(not_closed))


@gpu.command("test")
@click.argument("inventory", required=False)
@shared.limit_option
@click.option("--quick", is_flag=True, help="Measure each figure for less time.")
@click.option(
    "--seconds",
    type=click.IntRange(1, 7 * 86400),
    metavar="N",
    help=f"Of work whose results are checked. Default: {selftest.STRESS_S}, "
    f"or {selftest.QUICK_STRESS_S} with --quick.",
)
@shared.file_option("--baseline", help="Also judge speeds by a saved --json.")
@shared.timeout_option
@shared.output_option("--html", help="Write a self-contained report.")
@shared.json_option
def self_test(
    inventory: str | None,
    limit: Sequence[str],
    quick: bool,
    seconds: int | None,
    baseline: Path | None,
    timeout_s: int,
    html: Path | None,
    as_json: bool,
) -> int:
    """Make each free GPU work, here or on the inventory's hosts, and judge the results.

    It needs only NVIDIA's driver. It has not yet run on a real GPU, only on a stand-in.
    """
    if limit and not inventory:
        raise click.UsageError("--limit needs an INVENTORY")
    earlier = selftest.read_baseline(baseline) if baseline else []
    request = selftest.request(quick=quick, seconds=seconds, timeout_s=timeout_s)
    fleet = shared.connect(inventory, limit, timeout_s) if inventory else None
    hosts = selftest.run(request, fleet, earlier)
    if as_json:
        shared.print_hosts({name: host.as_json() for name, host in hosts.items()})
    else:
        selftest_report.show(console(), hosts)
    shared.print_errors({name: host.error for name, host in hosts.items() if host.error})
    if html:
        outputs.save(html, selftest_report.page(hosts).encode())
    return int(not all(host.passed for host in hosts.values()))


def _refresh_until_interrupted(live: Live, sampler: FleetSampler) -> None:
    while True:
        view = fleet_view(sampler.refresh())
        if interrupt.requested.is_set():  # the last whole view stays on the screen
            return
        live.update(view, refresh=True)
        time.sleep(_REFRESH_S)


def _write_trace(path: Path, gpus: Mapping[str, Iterable[Sample]], start_s: float) -> None:
    with outputs.replacing(path) as new:
        own_format.write(new, gpus, start_s)


def _is_recording(source: str) -> bool:
    path = Path(source)
    is_file = path.exists() and not path.is_dir()
    return path.suffix.lower() in (".csv", ".tsv", ".txt", ".json") or (
        is_file and path.suffix != ".py"
    )


def _moment(written: str | None) -> float:
    """Parse a time. One without a zone is local."""
    try:
        return datetime.fromisoformat(written).timestamp() if written else time.time()
    except ValueError:
        raise InputError(
            f"--until is {written!r}", hint="write it like 2025-01-31T18:17:03Z"
        ) from None
