"""The fleet report: the nodes to look at and why, then each difference, then the shapes."""

from collections.abc import Mapping

from rich.console import Console

from nodetune.cli.pages import rendering
from nodetune.cli.terminal import heading, plain
from nodetune.compare.findings import FleetFindings, shown
from nodetune.fleet.groups import count, grouped, names
from nodetune.model import documents

_MOST_NODES_AS_TEXT = 30


def as_document(found: FleetFindings) -> str:
    comparison = found.comparison
    return documents.dump(
        {
            "differences": [vars(difference) for difference in comparison.differences],
            "shapes": [{"name": shape.name, "hosts": shape.hosts} for shape in comparison.shapes],
            "errors": {name: str(error) for name, error in found.errors.items()},
            "failed_checks": found.failed_checks,
        }
    )


def _headline(found: FleetFindings) -> str:
    shapes, odd = found.comparison.shapes, len(found.reasons())
    compared = (host for shape in shapes for host in shape.hosts)
    total = len({*found.errors, *found.failed_checks, *compared})
    among = f"{count(total, 'node')} of {count(len(shapes), 'shape')}"
    if odd:
        return f"{count(odd, 'node')} to look at, among {among}"
    has_peers = any(len(shape.hosts) > 1 for shape in shapes)
    return f"No differences among {among}" if has_peers else f"Nothing to compare among {among}"


def show(out: Console, found: FleetFindings) -> None:
    out.print(plain(_headline(found), "bold"))
    groups = _by_reasons(found.reasons())
    for reasons, hosts in list(groups.items())[:_MOST_NODES_AS_TEXT]:
        out.print()
        out.print(plain(names(hosts), "bold yellow"))
        for reason in reasons:
            out.print(plain(f"  {reason}"))
    if left := sum(map(len, list(groups.values())[_MOST_NODES_AS_TEXT:])):
        out.print(f"\nAnd {count(left, 'node')} more: see --html or --json.")
    out.print()
    for shape in found.comparison.shapes:
        alone = " (alone, so compared with none)" if len(shape.hosts) == 1 else ""
        out.print(plain(f"{shape.name}: {count(len(shape.hosts), 'node')}{alone}"))


def page(found: FleetFindings) -> str:
    differences = [
        (d, shown(d.usual), grouped((host, shown(v)) for host, v in d.hosts.items()))
        for d in found.comparison.differences
    ]
    return rendering.render(
        "compare.html",
        heading=heading(),
        headline=_headline(found),
        groups=_by_reasons(found.reasons()),
        differences=differences,
        shapes=found.comparison.shapes,
        has_checks=found.has_checks,
    )


def _by_reasons(reasons: Mapping[str, list[str]]) -> dict[tuple[str, ...], list[str]]:
    """Join the nodes that have the same reasons."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for host, own in reasons.items():
        groups.setdefault(tuple(own), []).append(host)
    return groups
