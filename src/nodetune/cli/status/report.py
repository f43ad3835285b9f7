"""A node's state against its own plan, with its pods."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from nodetune.cli.change.report import change_lines, cpus_of, show_messages
from nodetune.cli.terminal import plain
from nodetune.fleet import bundle
from nodetune.fleet.groups import count, grouped, names, totals
from nodetune.fleet.outcome import Outcome, profile_name
from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.apply import drift
from nodetune.node.platform import Platform
from nodetune.node.tiers import observation

_VERSION = version("nodetune")
# With more hosts than this, tables of all their pods would bury the rest.
_HOSTS_WITH_POD_TABLES = 5
_DAMAGED_PLAN = f"{paths.PLAN} is damaged; `nodetune apply --profile` or `rollback` replaces it"


class Status:
    """What a report keeps of one host."""

    def __init__(self, error: NodetuneError | None = None) -> None:
        self.state = "failed"
        self.outcome = Outcome(error=error)
        self.details: dict[str, Any] = {}

    @classmethod
    def of(cls, node: Platform, observed: dict[str, Any] | None) -> "Status":
        """Return a node's status. `observed` is None where its pods could not be read."""
        status, plan = cls(), node.readable_plan
        damaged = node.has_damaged_plan
        outcome = status.outcome = Outcome(warnings=[_DAMAGED_PLAN]) if damaged else _drift(node)
        if plan and plan.profile.tiers.enabled and node.flavour.embedded_runtime:
            outcome.notes.append(
                "one unit runs the runtime and the kubelet: ordering is not guaranteed"
            )
        outcome.warnings += [*node.start_notes(), *node.start_notes(paths.start_error)]
        if observed:
            outcome.notes += observation.notes(observed)
            outcome.warnings += observed.get("warnings", [])
            try:
                observation.require_all_seen(observed)
            except NodetuneError as error:
                outcome.error = error
        if outcome.failure:
            status.state = "failed"
        elif outcome.changes or damaged or node.start_notes():
            status.state = "drifted"
        elif outcome.pending:
            status.state = "pending"
        elif plan is None:
            status.state = "untuned"
        else:
            status.state = "off" if node.switched_off else "tuned"
        unobserved_agent = "degraded" if node.is_running(paths.AGENT_UNIT) else "not running"
        status.details = {
            "agent": observed["agent"] if observed else unobserved_agent,
            "tier_mode": observed.get("tier_mode") if observed else None,
            "pods": observed["pods"] if observed else [],
            "housekeeping": str(plan.housekeeping) if plan else None,
            "isolated": str(plan.isolated) if plan else None,
            "left_out": node.start_notes(),
            "versions": _versions(node),
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        return status

    def as_json(self) -> dict[str, Any]:
        found = self.outcome.as_json(dry=True)
        profile = found.pop("previous_profile")
        del found["check_counts"]
        return {**found, "state": self.state, "profile": profile, **self.details}


def show_statuses(out: Console, statuses: Mapping[str, Status]) -> None:
    out.print(plain(totals([status.state for status in statuses.values()]), "bold"))
    out.print(f"Read by nodetune {_VERSION} on {datetime.now(UTC):%Y-%m-%d at %H:%M} UTC")
    read = {host: status for host, status in statuses.items() if status.details}
    groups = grouped((host, (s.state, tuple(_describe(s)))) for host, s in read.items())
    for (state, lines), hosts in groups.items():
        out.print()
        out.print(plain(f"{count(len(hosts), 'host')} {state}: {names(hosts)}", "bold"))
        for text, style in lines:
            out.print(plain(f"  {text}", style))
        out.print(plain(f"  Pods: {_pod_counts([read[host] for host in hosts])}"))
    with_pods = {host: s.details["pods"] for host, s in read.items() if s.details["pods"]}
    if len(statuses) <= _HOSTS_WITH_POD_TABLES:
        for host, its_pods in with_pods.items():
            out.print()
            out.print(plain(f"Pods on {host}", "bold"))
            out.print(Padding.indent(_pod_table(its_pods), 1))
    show_messages(out, {host: status.outcome for host, status in statuses.items()})
    if with_pods and len(statuses) > _HOSTS_WITH_POD_TABLES:
        out.print("\nFor each pod's tier, CPU wait and throttling, add --limit HOST or --json.")


def _drift(node: Platform) -> Outcome:
    steps, why_missing = drift.steps(node)
    outcome = Outcome.from_steps(node, steps, diffs=False)
    outcome.notes += filter(None, [why_missing, node.snapshot.value(paths.KUBELET_UNDONE)])
    outcome.compact()
    return outcome


def _versions(node: Platform) -> dict[str, str | None]:
    """Return the node's versions. Its program states none, so only ours is recognised."""
    installed = node.snapshot.facts.get("program_digest")
    kubelet = str(node.snapshot.facts.get("kubelet_version", "")).removeprefix("Kubernetes ")
    ours = "another release" if node.program_differs(bundle.zipapp()) else _VERSION
    return {
        "nodetune": ours if installed else None,
        "kernel": node.kernel_release or None,
        "kubelet": kubelet or None,
    }


def _describe(status: Status) -> Iterator[tuple[str, str]]:
    outcome, versions = status.outcome, status.details["versions"]
    if plan := outcome.plan_before:
        yield f"Profile: {profile_name(plan)}", ""
        yield f"CPUs: {cpus_of(plan)}", ""
    nodetune = versions["nodetune"] or "not installed"
    others = ", ".join(f"{name} {versions[name] or 'unknown'}" for name in ("kernel", "kubelet"))
    yield f"Versions: {others}, nodetune-node {nodetune}", ""
    mode = status.details["tier_mode"]
    yield f"Agent: {status.details['agent']}" + (f", tier mode {mode}" if mode else ""), ""
    yield from change_lines("Drift", outcome.changes, outcome, diffs=False)
    yield from change_lines("Pending", outcome.pending, outcome, diffs=False)


def _pod_counts(statuses: list[Status]) -> str:
    kinds = grouped(
        (pod["name"], pod["tier"] + (f" ({pod['protection']})" if pod["protection"] else ""))
        for status in statuses
        for pod in status.details["pods"]
    )
    return ", ".join(f"{len(found):,} {kind}" for kind, found in kinds.items()) or "none seen"


def _pod_table(rows: list[dict[str, Any]]) -> Table:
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
