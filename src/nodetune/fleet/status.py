"""Reads each host's state against its own plan, with its pods."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from typing import TYPE_CHECKING, Literal, TypedDict

from nodetune.fleet import bundle
from nodetune.fleet.gate.record import readable_previous
from nodetune.fleet.host_config import require_root
from nodetune.fleet.outcome import PENDING_STATUS, Outcome, OutcomeDocument, profile_name, revision
from nodetune.model import paths
from nodetune.model.errors import NodetuneError, Unreachable
from nodetune.node.apply import drift
from nodetune.node.metrics.hold_back_file import HoldBackDocument, HoldBackFile
from nodetune.node.metrics.spill_file import Spill, SpillDocument, SpillFile
from nodetune.node.metrics.state_file import NodeState
from nodetune.node.platform import Platform
from nodetune.node.tiers import observation
from nodetune.node.tiers.observed import ObservedPod, ObservedWindow

if TYPE_CHECKING:
    from nodetune.fleet.hosts import Fleet
    from nodetune.fleet.remote import Remote

VERSION = version("nodetune")
HostState = Literal["failed", "drifted", "pending", "untuned", "off", "tuned"]
_EXIT_STATUS = {"failed": 1, "drifted": PENDING_STATUS, "pending": PENDING_STATUS}
_WINDOW_S = 2
_DAMAGED_PLAN = f"{paths.PLAN} is damaged; `nodetune apply --profile` or `rollback` replaces it"


class NodeVersions(TypedDict):
    nodetune: str | None
    kernel: str | None
    kubelet: str | None


class StatusDetails(TypedDict, total=False):
    """What is known only of a host that could be read. Any other has none of these."""

    previous_revision: str | None  # or "stock"
    spill: SpillDocument | None
    hold_back: HoldBackDocument | None
    agent: str
    tier_mode: str | None
    pods: list[ObservedPod]
    housekeeping: str | None
    isolated: str | None
    left_out: list[str]
    versions: NodeVersions
    date: str


class StatusDocument(OutcomeDocument, StatusDetails):
    """A host in `nodetune status --json`."""


@dataclass(frozen=True)
class HostStatus:
    state: HostState
    outcome: Outcome  # what an apply of the host's own plan would do
    details: StatusDetails
    pod_counts: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # tier, protection

    @classmethod
    def of(cls, node: Platform, observed: ObservedWindow | None) -> "HostStatus":
        """Return a node's status. `observed` is None where its pods could not be read."""
        outcome = Outcome(warnings=[_DAMAGED_PLAN]) if node.has_damaged_plan else _drift(node)
        plan = node.readable_plan
        if plan and plan.profile.tiers.enabled and node.flavour.embedded_runtime:
            outcome.notes.append(
                "one unit runs the runtime and the kubelet: ordering is not guaranteed"
            )
        outcome.warnings += [*node.start_notes(), *node.start_notes(paths.start_error)]
        outcome.warnings += _warnings(node)
        if held := _hold_back(node):
            outcome.notes += held.describe()
        if observed:
            outcome.notes += observation.notes(observed)
            outcome.warnings += observed["warnings"]
            try:
                observation.require_all_seen(observed)
            except NodetuneError as error:
                outcome.error = error
        details = _details(node, observed)
        counts = Counter((pod["tier"], pod["protection"]) for pod in details["pods"])
        return cls(_state(node, outcome), outcome, details, counts)

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS.get(self.state, 0)

    def as_json(self) -> StatusDocument:
        plan = self.outcome.plan_before
        return {
            **self.outcome.summary(self.state, profile_name(plan), revision(plan)),
            **self.details,
        }


def read_statuses(fleet: "Fleet", *, with_pods: bool) -> dict[str, HostStatus]:
    """Without `with_pods` only the pods' counts are kept, since their rows are most of a status."""

    def read(remote: "Remote") -> HostStatus:
        status = _read_status(remote)
        if not with_pods:
            status.details["pods"] = []
        return status

    statuses = {}
    for name, found in fleet.each(read).items():
        if isinstance(found, NodetuneError):
            found = HostStatus("failed", Outcome(error=found), {})
        statuses[name] = found
    return statuses


def _read_status(remote: "Remote") -> HostStatus:
    node = remote.snapshot()
    require_root(node)
    try:
        observed = remote.call(observation.observe_window, _WINDOW_S)
    except NodetuneError as error:
        # The pods' tiers come from the plan.
        if isinstance(error, Unreachable) or not node.has_damaged_plan:
            raise
        observed = None
    return HostStatus.of(node, observed)


def _warnings(node: Platform) -> Iterator[str]:
    if spill := _spill(node):
        yield spill.describe()
    if state := NodeState.load(node.snapshot.files.get(paths.NODE_STATE, "")):
        yield from state.fights.values()
    if paths.GATE in node.snapshot.files:
        yield "a gate has yet to end; run its `nodetune apply` again"


def _spill(node: Platform) -> Spill | None:
    return SpillFile.load(node.snapshot.files.get(paths.SPILL, "")).current


def _hold_back(node: Platform) -> HoldBackFile | None:
    if node.readable_plan and node.readable_plan.holds_back:
        return HoldBackFile.load(node.snapshot.files.get(paths.HOLD_BACK_STATUS, ""))
    return None


def _previous_revision(node: Platform) -> str | None:
    """Return None where `rollback --previous` has nothing to go back to."""
    previous = readable_previous(node)
    if previous is None or revision(previous.plan) == revision(node.readable_plan):
        return None
    return revision(previous.plan) or "stock"


def _drift(node: Platform) -> Outcome:
    steps, why_missing = drift.steps(node)
    outcome = Outcome.from_steps(node, steps, diffs=False)
    outcome.notes += filter(None, [why_missing, node.snapshot.value(paths.KUBELET_UNDONE)])
    outcome.compact()
    return outcome


def _state(node: Platform, outcome: Outcome) -> HostState:
    if outcome.failure:
        return "failed"
    if outcome.changes or node.has_damaged_plan or node.start_notes():
        return "drifted"
    if outcome.pending:
        return "pending"
    if node.readable_plan is None:
        return "untuned"
    return "off" if node.switched_off else "tuned"


def _details(node: Platform, observed: ObservedWindow | None) -> StatusDetails:
    plan = node.readable_plan
    unobserved_agent = "degraded" if node.is_running(paths.AGENT_UNIT) else "not running"
    return {
        "previous_revision": _previous_revision(node),
        "spill": spill.as_json() if (spill := _spill(node)) else None,
        "hold_back": held.as_json() if (held := _hold_back(node)) else None,
        "agent": observed["agent"] if observed else unobserved_agent,
        "tier_mode": observed["tier_mode"] if observed else None,
        "pods": observed["pods"] if observed else [],
        "housekeeping": str(plan.housekeeping) if plan else None,
        "isolated": str(plan.isolated) if plan else None,
        "left_out": node.start_notes(),
        "versions": _versions(node),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def _versions(node: Platform) -> NodeVersions:
    """Return the node's versions. Its program states none, so only ours is recognised."""
    installed = node.snapshot.facts.get("program_digest")
    kubelet = str(node.snapshot.facts.get("kubelet_version", "")).removeprefix("Kubernetes ")
    ours = "another release" if node.program_differs(bundle.zipapp()) else VERSION
    return {
        "nodetune": ours if installed else None,
        "kernel": node.kernel_release or None,
        "kubelet": kubelet or None,
    }
