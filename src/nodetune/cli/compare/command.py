"""`nodetune compare`."""

from collections.abc import Sequence
from pathlib import Path

import click

from nodetune.cli import late, outputs, shared
from nodetune.cli.compare import report
from nodetune.cli.terminal import console
from nodetune.compare import findings, sources
from nodetune.compare.saved_results import SavedResults


@click.command()
@click.argument("nodes", nargs=-1, required=True, metavar="(INVENTORY | CAPTURE...)")
@shared.limit_option
@click.option("--jitter", is_flag=True, help="Also run the jitter probe, which loads each host.")
@shared.file_option("--verify", help="Add the failures and jitter of a verify --json.")
@shared.file_option("--gpu-test", help="Add the failures and speeds of a gpu test --json.")
@shared.timeout_option
@shared.output_option("--html", help="Write a self-contained report.")
@shared.json_option
def compare(
    nodes: Sequence[str],
    limit: Sequence[str],
    jitter: bool,
    verify: Path | None,
    gpu_test: Path | None,
    timeout_s: int,
    html: Path | None,
    as_json: bool,
) -> int:
    """Name the nodes that differ from others of their shape. Only reads."""
    saved = [SavedResults.of_verify(verify)] if verify else []
    if gpu_test:
        saved.append(SavedResults.of_gpu_test(gpu_test))
    if len(nodes) == 1 and not sources.is_capture(Path(nodes[0])):
        fleet = shared.connect(nodes[0], limit, timeout_s)
        found = late.live.compare(fleet, saved, jitter=jitter)
    elif limit or jitter:
        raise click.UsageError("--limit and --jitter need an INVENTORY")
    else:
        captures = sources.find_captures([Path(node) for node in nodes])
        outputs.require_apart(html, captures.values())
        found = findings.of_captures(captures, saved)
    if as_json:
        click.echo(report.as_document(found), nl=False)
    else:
        report.show(console(), found)
    shared.print_errors(found.errors)
    if html:
        outputs.save(html, report.page(found).encode())
    return found.exit_status
