"""`nodetune verify`."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodetune.checking.baseline import timer_p99_limit_us
from nodetune.cli import shared
from nodetune.cli.terminal import console
from nodetune.cli.verify import report as checks
from nodetune.cli.verify.html import report_page
from nodetune.fleet.connectors.addressing import CONTEXT_VARIABLE
from nodetune.fleet.host_config import HostConfig
from nodetune.model.errors import NodetuneError
from nodetune.node.apply import image
from nodetune.node.apply.reads import reads_for
from nodetune.profiles import loading

if TYPE_CHECKING:
    from nodetune.fleet.remote import Remote

# With more hosts than this, a line for each step of each host would bury the report.
_MOST_NAMED_HOSTS = 4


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
    gate: str,
    allow_skip: Sequence[str],
    baseline: Path | None,
    as_json: bool,
    junit: Path | None,
    html: Path | None,
) -> int:
    """Check nodes against their plan, and measure jitter and throttling on them."""
    options = [f"--nodetune-allow-skip={probe}" for probe in allow_skip]
    options += ["--nodetune-quick"] if quick else []
    if baseline:
        timer_p99_limit_us(baseline)  # a bad file is refused before any host is measured
    if inventory and not root:
        # The cluster that is cordoned must be the one whose nodes are reached.
        if kubeconfig:
            os.environ["KUBECONFIG"] = str(kubeconfig)
        if context:
            os.environ[CONTEXT_VARIABLE] = context
        remotes = shared.connect(inventory, limit, timeout_s)
        results = _verify_hosts(remotes, profile, options, baseline, site_folder)
    elif root and site_folder:
        raise click.UsageError("--checks needs running hosts, not --root")
    elif root and not inventory:
        from nodetune.checking import runner

        # A folder that is no image is bad input, not a failed check.
        image.snapshot(reads_for(), root=str(root))
        results = {str(root): runner.verify_image(root, loading.load(profile))}
    else:
        raise click.UsageError("give an INVENTORY, or --root DIR")
    if as_json:
        shared.print_hosts(results)
    else:
        checks.show_checks(console(), results)
    if junit:
        shared.save(junit, checks.junit(results))
    if html:
        shared.save(html, report_page(results).encode())
    failures = (c for result in results.values() for c in result["checks"] if c["status"] == "fail")
    return int(any(gate in ("all", check["scope"]) for check in failures))


def _verify_hosts(
    remotes: "list[Remote]",
    profile: Path | None,
    options: list[str],
    baseline: Path | None,
    site_folder: Path | None,
) -> dict[str, dict[str, Any]]:
    from nodetune.checking import runner
    from nodetune.checking.probe_cordon import ProbeCordons
    from nodetune.fleet.parallel import PARALLEL, each

    site = runner.SiteChecks(site_folder, options) if site_folder else None
    options = [*options, f"--baseline={baseline}"] if baseline else options
    configs = {remote.name: HostConfig.of(remote.host, profile) for remote in remotes}
    finished: dict[str, list[runner.Check]] = {remote.name: [] for remote in remotes}
    activities: dict[str, str] = {}
    cordons = ProbeCordons()
    cordons_left: dict[str, str] = {}

    def begin(host: str, activity: str) -> None:
        if activities.get(host) != activity and len(remotes) <= _MOST_NAMED_HOSTS:
            shared.progress(f"{host}: {activity}")
        activities[host] = activity

    def examine(remote: "Remote") -> dict[str, Any]:
        callbacks = partial(begin, remote.name), finished[remote.name].append
        under_cordon = partial(
            cordons.run,
            say=lambda message: shared.progress(f"{remote.name}: {message}"),
            on_left=lambda message: cordons_left.update({remote.name: message}),
        )
        asked = configs[remote.name].profile
        try:
            return runner.verify(
                remote, asked, options, site, *callbacks, under_cordon=under_cordon
            )
        finally:
            activities.pop(remote.name, None)

    def report(hosts_done: str) -> None:
        counts = Counter(activities.values())
        counts.update("failing" for found in finished.values() if checks.tally(found)["fail"])
        shared.progress("; ".join([hosts_done, *(f"{n} {what}" for what, n in counts.items())]))

    # Probes load a node, so fewer hosts run them at once than are read.
    parallel = PARALLEL if "--nodetune-quick" in options else runner.MOST_FORKS
    results = {
        name: runner.failed(found, finished[name]) if isinstance(found, NodetuneError) else found
        for name, found in each(remotes, examine, parallel, progress=report).items()
    }
    for name, message in cordons_left.items():
        results[name]["checks"].append(runner.cordon_left(message))
    return results
