"""`nodetune verify`."""

from collections.abc import Sequence
from pathlib import Path

import click

from nodetune.checking.baseline import timer_p99_limit_us
from nodetune.checking.summary import fail_the_gate
from nodetune.cli import late, outputs, shared
from nodetune.cli.terminal import console
from nodetune.cli.verify import report as checks
from nodetune.cli.verify.html import report_page


@click.command()
@click.argument("inventory", required=False)
@shared.folder_option("--root", help="A mounted image, in place of hosts.")
@shared.profile_option
@shared.checks_option
@shared.limit_option
@shared.timeout_option
@shared.kubeconfig_option
@shared.context_option
@click.option("--quick", is_flag=True, help="Only read: run no probes.")
@click.option(
    "--gpu-test", is_flag=True, help="Also make free GPUs work. This has not run on a real GPU."
)
@shared.choice_option("--gate", ["all", "node"], "With `node`, tenants' mistakes fail no run.")
@click.option(
    "--allow-skip",
    type=click.Choice(["jitter", "pods"]),
    multiple=True,
    help="Do not fail when this probe cannot run.",
)
@shared.file_option("--baseline", help="Take latency limits from a saved --json.")
@shared.json_option
@shared.output_option("--junit", help="Write JUnit XML.")
@shared.output_option("--html", help="Write a self-contained report.")
def verify(
    inventory: str | None,
    root: Path | None,
    profile: Path | None,
    site_folder: Path | None,
    limit: Sequence[str],
    timeout_s: int,
    kubeconfig: Path | None,
    context: str | None,
    quick: bool,
    gpu_test: bool,
    gate: str,
    allow_skip: Sequence[str],
    baseline: Path | None,
    as_json: bool,
    junit: Path | None,
    html: Path | None,
) -> int:
    """Check nodes against their plan, and measure jitter and throttling on them."""
    if gpu_test and (quick or root):
        raise click.UsageError("--gpu-test is a probe, which --quick and --root do not run")
    if baseline:
        timer_p99_limit_us(baseline)  # a bad file is refused before any host is measured
    if inventory and not root:
        fleet = shared.connect(inventory, limit, timeout_s, kubeconfig, context)
        results = late.verifying.verify(
            fleet,
            profile_file=profile,
            site_folder=site_folder,
            quick=quick,
            gpu_test=gpu_test,
            allow_skip=allow_skip,
            baseline=baseline,
        )
    elif root and site_folder:
        raise click.UsageError("--checks needs running hosts, not --root")
    elif root and not inventory:
        results = late.mounted_image.verify(root, profile)
    else:
        raise click.UsageError("give an INVENTORY, or --root DIR")
    if as_json:
        shared.print_hosts(results)
    else:
        checks.show_checks(console(), results)
    if junit:
        outputs.save(junit, checks.junit(results))
    if html:
        outputs.save(html, report_page(results).encode())
    return int(fail_the_gate(results, gate))
