"""A node's state against its own plan, with its pods."""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from nodetune.cli.change.report import change_lines, cpus_of, show_messages
from nodetune.cli.terminal import plain
from nodetune.fleet.groups import count, grouped, names, totals
from nodetune.fleet.outcome import profile_name, revision
from nodetune.fleet.status import VERSION, HostStatus
from nodetune.node.tiers import observation
from nodetune.node.tiers.observed import ObservedPod

# With more hosts than this, tables of all their pods would bury the rest.
HOSTS_WITH_POD_TABLES = 5


def show_statuses(out: Console, statuses: Mapping[str, HostStatus]) -> None:
    out.print(plain(totals([status.state for status in statuses.values()]), "bold"))
    out.print(f"Read by nodetune {VERSION} on {datetime.now(UTC):%Y-%m-%d at %H:%M} UTC")
    read = {host: status for host, status in statuses.items() if status.details}
    groups = grouped((host, (s.state, tuple(_describe(s)))) for host, s in read.items())
    for (state, lines), hosts in groups.items():
        out.print()
        out.print(plain(f"{count(len(hosts), 'host')} {state}: {names(hosts)}", "bold"))
        for text, style in lines:
            out.print(plain(f"  {text}", style))
        out.print(plain(f"  Pods: {_pod_counts([read[host] for host in hosts])}"))
    for host, status in read.items():
        if pods := status.details["pods"]:
            out.print()
            out.print(plain(f"Pods on {host}", "bold"))
            out.print(Padding.indent(_pod_table(pods), 1))
    show_messages(out, {host: status.outcome for host, status in statuses.items()})
    if any(status.pod_counts and not status.details["pods"] for status in read.values()):
        out.print("\nFor each pod's tier, CPU wait and throttling, add --limit HOST or --json.")


def _describe(status: HostStatus) -> Iterator[tuple[str, str]]:
    outcome, versions = status.outcome, status.details["versions"]
    if plan := outcome.plan_before:
        yield f"Profile: {profile_name(plan)}", ""
        previous = status.details["previous_revision"] or "none is kept"
        yield f"Revision: {revision(plan)} (previous: {previous})", ""
        yield f"CPUs: {cpus_of(plan)}", ""
    nodetune = versions["nodetune"] or "not installed"
    others = ", ".join(f"{name} {versions[name] or 'unknown'}" for name in ("kernel", "kubelet"))
    yield f"Versions: {others}, nodetune-node {nodetune}", ""
    mode = status.details["tier_mode"]
    yield f"Agent: {status.details['agent']}" + (f", tier mode {mode}" if mode else ""), ""
    yield from change_lines("Drift", outcome.changes, outcome, diffs=False)
    yield from change_lines("Pending", outcome.pending, outcome, diffs=False)


def _pod_counts(statuses: list[HostStatus]) -> str:
    counts = sum((status.pod_counts for status in statuses), Counter[tuple[str, str | None]]())
    kinds = (
        f"{number:,} {tier}" + (f" ({protection})" if protection else "")
        for (tier, protection), number in counts.most_common()
    )
    return ", ".join(kinds) or "none seen"


def _pod_table(rows: list[ObservedPod]) -> Table:
    table = Table("Pod", "QoS", "Tier", "Protection", "CPU wait", "Throttled", box=None)
    table.columns[0].overflow = "fold"
    if is_placed := any(map(observation.describe_placement, rows)):
        table.add_column("Placement")
    for pod in rows:
        table.add_row(
            plain(f"{pod['namespace']}/{pod['name']}"),
            *(plain(pod[key] or "-") for key in ("qos", "tier", "protection")),
            *(f"{pod[key]:.0f}%" for key in ("cpu_wait_percent", "throttled_percent")),
            *([plain(observation.describe_placement(pod) or "-")] if is_placed else []),
        )
    return table
