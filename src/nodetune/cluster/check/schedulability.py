"""Decides whether any node group could ever schedule a pod."""

from collections.abc import Sequence
from typing import NamedTuple

from nodetune.cluster.check.group import NodeGroup
from nodetune.cluster.fit import Mismatch, NodeShape, distance, mismatches
from nodetune.cluster.objects import GPU, ApiPod

FITS, NEVER, WHILE_A_NODE_EXISTS, UNKNOWN = "fits", "never", "only-while-a-node-exists", "unknown"
_MOST_GROUPS_NAMED = 3


class Finding(NamedTuple):
    verdict: str
    reason: str


def check(pod: ApiPod | str, groups: Sequence[NodeGroup]) -> Finding:
    if isinstance(pod, str):
        return Finding(UNKNOWN, f"not judged: {pod}")
    by_name: dict[str, list[NodeGroup]] = {}
    for group in groups:
        by_name.setdefault(group.name, []).append(group)
    unjudged = f"; {' and '.join(pod.unmodelled)} not judged" if pod.unmodelled else ""
    new: dict[str, list[Mismatch]] = {}
    for name, named in by_name.items():
        new[name] = _nearest(pod, [shape for group in named for shape in group.templates])
        if not new[name] and pod.unmodelled:
            return Finding(UNKNOWN, f"{name} suits what is known of it{unjudged}")
        if not new[name]:
            return Finding(FITS, f"{name} can make a node for it")
    for name, found in new.items():
        if not distance(found)[0]:
            return Finding(UNKNOWN, f"{name} may do, but {_joined(found)}{unjudged}")
    running: dict[str, list[Mismatch]] = {}
    for name, named in by_name.items():
        running[name] = _nearest(pod, [shape for group in named for shape in group.running])
        if not distance(running[name])[0]:
            certain = [mismatch for mismatch in new[name] if mismatch.certain]
            reason = f"a running node of {name} may take it, but none would be made for it"
            return Finding(WHILE_A_NODE_EXISTS, f"{reason}: {_joined(certain)}")
    # Groups with GPUs first, since those are the ones that a GPU pod's author had in mind.
    ranked = sorted(
        running, key=lambda n: (any(m.lacks == GPU for m in running[n]), distance(running[n]))
    )
    reasons = [
        f"In {name}, {_joined([mismatch for mismatch in running[name] if mismatch.certain])}."
        for name in ranked[:_MOST_GROUPS_NAMED]
    ]
    rest = len(ranked) - _MOST_GROUPS_NAMED
    more = f" {rest} more suit it no better." if rest > 0 else ""
    return Finding(NEVER, " ".join(reasons) + more)


def warnings(groups: Sequence[NodeGroup]) -> list[str]:
    untainted = [
        f"{group.name} has GPUs and no taint, so other pods can fill its nodes and keep them up"
        for group in groups
        if group.has_untainted_gpus
    ]
    unread = [f"{group.name} was not judged" for group in groups if group.is_unread]
    return untainted + unread + [warning for group in groups for warning in group.warnings]


def _nearest(pod: ApiPod, shapes: Sequence[NodeShape]) -> list[Mismatch]:
    found = (mismatches(pod, shape) for shape in shapes)
    return min(found, key=distance, default=[Mismatch("it can have no new node")])


def _joined(found: list[Mismatch]) -> str:
    return "; ".join(mismatch.reason for mismatch in found)
