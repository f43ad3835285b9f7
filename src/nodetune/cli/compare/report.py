"""The fleet report: the nodes to look at and why, then each difference, then the shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console

from nodetune.cli.pages import rendering
from nodetune.cli.terminal import plain
from nodetune.cli.verify import check_summary
from nodetune.compare.differences import Comparison
from nodetune.fleet.groups import count, grouped, names

_MOST_NODES_AS_TEXT = 30
# What most likely slows a job comes first. Keys that match none come last.
_GRAVEST_FIRST = (
    *("gpus.count", "rdma.active", "nics.count", "cpus.", "gpus.link", "rdma.rate", "nics.link"),
    *("gpus.acs", "gpus.iommu", "memory", "numa", "jitter", "governor", "gpus.", "nvme."),
)


@dataclass(frozen=True)
class FleetReport:
    comparison: Comparison
    errors: Mapping[str, str]
    failed_checks: Mapping[str, list[dict[str, str]]] = field(default_factory=dict)
    has_checks: bool = False  # the results of a verify were given

    def as_json(self) -> dict[str, Any]:
        return {
            "differences": [vars(difference) for difference in self.comparison.differences],
            "shapes": [{"name": s.name, "hosts": s.hosts} for s in self.comparison.shapes],
            "errors": self.errors,
            "failed_checks": self.failed_checks,
        }

    def reasons(self) -> dict[str, list[str]]:
        """Return why to look at each node, with the worst node and its worst reason first."""
        found = [(-2, host, f"it could not be read: {text}") for host, text in self.errors.items()]
        for host, checks in self.failed_checks.items():
            found += [(-1, host, f"{check['id']} failed: {check['detail']}") for check in checks]
        for difference in self.comparison.differences:
            key, usual = difference.key, _shown(difference.usual)
            ranks = (n for n, start in enumerate(_GRAVEST_FIRST) if key.startswith(start))
            rank = next(ranks, len(_GRAVEST_FIRST))
            for host, value in difference.hosts.items():
                found.append((rank, host, f"{key} is {_shown(value)} (usually {usual})"))
        reasons: dict[str, list[str]] = {}
        for _, host, reason in sorted(found, key=lambda entry: entry[:2]):
            reasons.setdefault(host, []).append(reason)
        return reasons

    def headline(self) -> str:
        shapes, odd = self.comparison.shapes, len(self.reasons())
        compared = (host for shape in shapes for host in shape.hosts)
        total = len({*self.errors, *self.failed_checks, *compared})
        among = f"{count(total, 'node')} of {count(len(shapes), 'shape')}"
        if odd:
            return f"{count(odd, 'node')} to look at, among {among}"
        has_peers = any(len(shape.hosts) > 1 for shape in shapes)
        return f"No differences among {among}" if has_peers else f"Nothing to compare among {among}"

    def show(self, out: Console) -> None:
        out.print(plain(self.headline(), "bold"))
        groups = _by_reasons(self.reasons())
        for reasons, hosts in list(groups.items())[:_MOST_NODES_AS_TEXT]:
            out.print()
            out.print(plain(names(hosts), "bold yellow"))
            for reason in reasons:
                out.print(plain(f"  {reason}"))
        if left := sum(map(len, list(groups.values())[_MOST_NODES_AS_TEXT:])):
            out.print(f"\nAnd {count(left, 'node')} more: see --html or --json.")
        out.print()
        for shape in self.comparison.shapes:
            alone = " (alone, so compared with none)" if len(shape.hosts) == 1 else ""
            out.print(plain(f"{shape.name}: {count(len(shape.hosts), 'node')}{alone}"))

    def page(self) -> str:
        differences = [
            (d, _shown(d.usual), grouped((host, _shown(v)) for host, v in d.hosts.items()))
            for d in self.comparison.differences
        ]
        return rendering.render(
            "compare.html",
            heading=check_summary.heading(),
            headline=self.headline(),
            groups=_by_reasons(self.reasons()),
            differences=differences,
            shapes=self.comparison.shapes,
            has_checks=self.has_checks,
        )


def _by_reasons(reasons: Mapping[str, list[str]]) -> dict[tuple[str, ...], list[str]]:
    """Join the nodes that have the same reasons."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for host, own in reasons.items():
        groups.setdefault(tuple(own), []).append(host)
    return groups


def _shown(value: object) -> str:
    return "not set" if value is None else str(value)
