"""Groups nodes by shape, and finds where each differs from its group's usual value."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nodetune.compare.shapes import HardwareShape, group
from nodetune.compare.sharing import SET, hidden
from nodetune.compare.traits import GPU_TEST, JITTER, LAUNCHES, MEMORY, Traits
from nodetune.fleet.gpus.speeds import OF_PEERS

# Firmware and the kernel reserve a little more or less. One DIMM of 48 is over 2%.
_MEMORY_SHARE, _MEMORY_GIB = 0.015, 0.5
_JITTER_FACTOR, _JITTER_US = 2, 20
# These follow from another, and would say the same thing twice.
_FOLLOWS = {"gpus.numa_nodes": ("gpus.count", "numa_nodes"), "rdma.active_ports": ("nics.count",)}
_ANOTHER = "another value"


@dataclass(frozen=True)
class TraitDifference:
    key: str
    usual: Any  # None: most of them lack this argument or setting
    hosts: dict[str, Any]
    shape: str


@dataclass(frozen=True)
class Comparison:
    shapes: list[HardwareShape]
    differences: list[TraitDifference]


def compare(nodes: Mapping[str, Traits]) -> Comparison:
    shapes = group(nodes)
    found = (d for s in shapes for d in _differences(s.name, {n: nodes[n] for n in s.hosts}))
    return Comparison(shapes, list(found))


def _differences(shape: str, nodes: Mapping[str, Traits]) -> Iterator[TraitDifference]:
    """A node that does not report a trait, as an old capture may not, is left out for that one."""
    odd = {key: _outliers(key, values) for key, values in _columns(nodes)}
    for key, (usual, hosts) in odd.items():
        explained = {
            name for cause in _FOLLOWS.get(key, ()) if cause in odd for name in odd[cause][1]
        }
        if hosts := {name: value for name, value in hosts.items() if name not in explained}:
            yield TraitDifference(key, usual, hosts, shape)


def _columns(nodes: Mapping[str, Traits]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each key with its value by node. A table gives a key for each of its entries."""
    for key in dict.fromkeys(key for traits in nodes.values() for key in traits):
        known = {name: traits[key] for name, traits in nodes.items() if key in traits}
        tables = {name: value for name, value in known.items() if isinstance(value, dict)}
        if not tables:
            yield key, known
        for entry in sorted({entry for table in tables.values() for entry in table}):
            yield f"{key}.{entry}", {name: table.get(entry) for name, table in tables.items()}


def _outliers(key: str, values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the usual value, and the nodes that have another."""
    if key == MEMORY:
        usual = statistics.median_high(values.values())
        room = max(_MEMORY_SHARE * usual, _MEMORY_GIB)
        return usual, {name: gib for name, gib in values.items() if abs(gib - usual) > room}
    if key in (JITTER, LAUNCHES):
        usual = statistics.median_low(values.values())
        limit = _JITTER_FACTOR * usual + _JITTER_US
        return usual, {name: micros for name, micros in values.items() if micros > limit}
    if key.startswith(GPU_TEST):
        usual = statistics.median_high(values.values())
        return usual, {name: speed for name, speed in values.items() if speed < OF_PEERS * usual}
    shown = {name: SET if hidden(value) else value for name, value in values.items()}
    usual = _most_common(shown.values())
    if usual == SET:
        shown |= dict.fromkeys(_with_another_hidden_value(values), _ANOTHER)
    return usual, {name: value for name, value in shown.items() if value != usual}


def _with_another_hidden_value(values: dict[str, Any]) -> Iterator[str]:
    """Yield the nodes whose value is not the usual one of those that were read in the same run."""
    runs: dict[str, dict[str, str]] = {}
    for name, value in values.items():
        if found := hidden(value):
            runs.setdefault(found.run, {})[name] = found.digest
    for digests in runs.values():
        # A tie goes to the first node's, since the order of digests is chance.
        [(usual, _)] = Counter(digests[name] for name in sorted(digests)).most_common(1)
        yield from (name for name, digest in digests.items() if digest != usual)


def _most_common(values: Iterable[Any]) -> Any:
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], _rank(value)))


def _rank(value: Any) -> tuple[float, str]:
    """Break a tie: of two counts, the lower is likelier to be the fault."""
    return (value, "") if isinstance(value, int | float) else (0, str(value or ""))
