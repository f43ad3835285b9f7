"""Groups nodes by shape. A few nodes that differ a little from many belong to those many."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from more_itertools import map_reduce

from nodetune.compare.traits import Traits

_CPUS, _GPUS = "cpus.online", "gpus.count"
_KEYS = (_GPUS, _CPUS, "numa_nodes", "cpus.model", "gpus.model", "product")
_MILD = 0.75  # of the CPUs or GPUs are left


@dataclass
class HardwareShape:
    name: str
    usual: dict[str, Any]
    founders: int  # how many nodes have just these values
    hosts: list[str] = field(default_factory=list)


def group(nodes: Mapping[str, Traits]) -> list[HardwareShape]:
    alike: dict[tuple[Any, ...], list[str]]
    alike = map_reduce(nodes, lambda name: tuple(map(nodes[name].get, _KEYS)))
    shapes: list[HardwareShape] = []
    # The largest first, and of equals the one that has lost nothing.
    for values, hosts in sorted(alike.items(), key=lambda g: (-len(g[1]), -g[0][0], -g[0][1])):
        own = {key: value for key, value in zip(_KEYS, values, strict=True) if value is not None}
        near = [shape for shape in shapes if _belongs(own, len(hosts), shape)]
        if not near:
            near.append(HardwareShape(_name(own, shapes), own, len(hosts)))
            shapes += near
        min(near, key=lambda shape: _distance(own, shape.usual)).hosts += hosts
    return shapes


def _belongs(own: dict[str, Any], count: int, shape: HardwareShape) -> bool:
    unequal = _unequal(own, shape.usual)
    if not unequal or (unequal == [_GPUS] and own[_GPUS] + 1 == shape.usual[_GPUS] >= 4):
        return True
    shares = [_share(own, shape.usual, key) for key in unequal]
    if min(shares) >= _MILD:
        return count <= max(1, shape.founders // 2)
    # One large difference, such as SMT or half of the GPUs, in a few nodes among many.
    is_rare = shape.founders > 1 and count <= max(1, shape.founders // 5)
    return is_rare and len(unequal) == 1 and _share(own, shape.usual, _CPUS) >= 0.5


def _unequal(own: dict[str, Any], usual: dict[str, Any]) -> list[str]:
    return [key for key in own if key in usual and own[key] != usual[key]]


def _share(own: dict[str, Any], usual: dict[str, Any], key: str) -> float:
    """Return the smaller count as a share of the larger, or 0 for values that are not counts."""
    if key not in (_CPUS, _GPUS):
        return 0
    return float(min(own[key], usual[key]) / max(own[key], usual[key]))


def _distance(own: dict[str, Any], usual: dict[str, Any]) -> tuple[int, float]:
    unequal = _unequal(own, usual)
    return len(unequal), -math.fsum(_share(own, usual, key) for key in unequal)


def _name(own: dict[str, Any], others: list[HardwareShape]) -> str:
    counts = f"{own[_CPUS]} CPUs, {own[_GPUS]} GPU{'' if own[_GPUS] == 1 else 's'}"
    name = f"{own['product']} ({counts})" if "product" in own else counts
    namesakes = sum(other.name.partition(" #")[0] == name for other in others)
    return f"{name} #{namesakes + 1}" if namesakes else name
