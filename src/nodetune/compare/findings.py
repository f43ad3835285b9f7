"""The result of `nodetune compare`: which nodes to look at, and why."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nodetune.compare import differences, sources
from nodetune.compare.differences import Comparison
from nodetune.compare.saved_results import FailedCheck, SavedResults
from nodetune.compare.traits import UNREAD, Traits
from nodetune.fleet.outcome import PENDING_STATUS, worst
from nodetune.model.errors import NodetuneError

# What most likely slows a job comes first. Keys that match none come last.
_GRAVEST_FIRST = (
    *("gpus.count", "rdma.active", "nics.count", "cpus.", "gpus.link", "rdma.rate", "nics.link"),
    *(
        "gpu_test",
        "gpus.acs",
        "gpus.iommu",
        "memory",
        "numa",
        "jitter",
        "governor",
        "gpus.",
        "nvme.",
    ),
)
_RANK_OF_AN_ERROR, _RANK_OF_A_FAILED_CHECK = -2, -1


@dataclass(frozen=True)
class FleetFindings:
    comparison: Comparison
    errors: Mapping[str, NodetuneError]
    failed_checks: Mapping[str, list[FailedCheck]] = field(default_factory=dict)
    has_checks: bool = False  # the results of a verify or a GPU test were given

    @property
    def exit_status(self) -> int:
        differs = PENDING_STATUS if self.comparison.differences else 0
        failed = 1 if self.failed_checks else 0
        return worst([differs, failed, *(error.exit_status for error in self.errors.values())])

    def reasons(self) -> dict[str, list[str]]:
        """Return why to look at each node, with the worst node and its worst reason first."""
        ranked = []
        for host, error in self.errors.items():
            ranked.append((_RANK_OF_AN_ERROR, host, f"it could not be read: {error}"))
        for host, checks in self.failed_checks.items():
            for check in checks:
                reason = f"{check['id']} failed: {check['detail']}"
                ranked.append((_RANK_OF_A_FAILED_CHECK, host, reason))
        for difference in self.comparison.differences:
            key, usual, rank = difference.key, shown(difference.usual), _rank(difference.key)
            for host, value in difference.hosts.items():
                ranked.append((rank, host, f"{key} is {shown(value)} (usually {usual})"))
        reasons: dict[str, list[str]] = {}
        for _, host, reason in sorted(ranked, key=lambda entry: entry[:2]):
            reasons.setdefault(host, []).append(reason)
        return reasons


def of_captures(captures: dict[str, Path], saved: Sequence[SavedResults]) -> FleetFindings:
    saved = [results.about(captures) for results in saved]
    return of_nodes(sources.read_captures(captures), saved)


def of_nodes(
    nodes: Mapping[str, Traits | NodetuneError], saved: Sequence[SavedResults]
) -> FleetFindings:
    """Compare the nodes. One that was read in part is compared, and has an error too."""
    errors = {name: found for name, found in nodes.items() if isinstance(found, NodetuneError)}
    measured: dict[str, Traits] = {}
    failed_checks: dict[str, list[FailedCheck]] = {}
    for results in saved:
        for name, figures in results.traits.items():
            measured.setdefault(name, {}).update(figures)
        for name, failed in results.failed_checks.items():
            failed_checks.setdefault(name, []).extend(failed)
    traits = {}
    for name, found in nodes.items():
        if not isinstance(found, NodetuneError):
            traits[name] = {**measured.get(name, {}), **found}
            if unread := traits[name].pop(UNREAD, None):
                errors[name] = NodetuneError(unread)
    return FleetFindings(differences.compare(traits), errors, failed_checks, bool(saved))


def shown(value: object) -> str:
    return "not set" if value is None else str(value)


def _rank(key: str) -> int:
    ranks = (rank for rank, start in enumerate(_GRAVEST_FIRST) if key.startswith(start))
    return next(ranks, len(_GRAVEST_FIRST))
