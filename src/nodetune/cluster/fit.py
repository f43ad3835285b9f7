"""Decides whether a pod fits on a node, or on one that an autoscaler would create."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nodetune.cluster.objects import GPU, ApiNode, ApiPod, Requirement, Taint, Term, text
from nodetune.kube.resources import Raw
from nodetune.model.gpu_rule import counts_gpus
from nodetune.model.node_labels import PROFILE_LABEL, STARTUP_TAINT, STARTUP_TAINTS

NOTHING, ANYTHING = re.compile("(?!)"), re.compile(".*")
# Taints that a node sheds by itself, and that an autoscaler may be told to ignore.
_PASSING_TAINT = re.compile(r"(startup|ignore|status)-taint\.cluster-autoscaler\..*|.*not-ready")
_ABOUT_GPUS = re.compile("gpu|accelerator", re.IGNORECASE)


@dataclass(frozen=True)
class NodeShape:
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    free: Mapping[str, int]
    host_ports: frozenset[str] = frozenset()
    # The rest is for a node that does not exist yet.
    complete: bool = True  # whether `free` lists every resource
    surely_free: Mapping[str, int] = field(default_factory=dict)  # where `free` is only the most
    causes: Mapping[str, str] = field(default_factory=dict)  # the setting behind each amount
    choices: Mapping[str, Term] = field(default_factory=dict)  # labels that are chosen for the pod
    unspecified: re.Pattern[str] = NOTHING  # labels whose value is not given
    bounds: Mapping[str, Term] = field(default_factory=dict)  # what is known of those values
    # Whether ExtendedResourceToleration has yet to add its tolerations. None is unknown.
    tolerates_requests: bool | None = False
    lists_startup_taints: bool = False  # apart from `taints`, of which none is then ignored
    doubt: str = ""  # why there may be no such node

    @classmethod
    def of(cls, node: ApiNode, residents: Iterable[ApiPod] = ()) -> "NodeShape":
        free, ports = Counter(node.allocatable), frozenset[str]()
        for pod in residents:
            free.subtract(pod.requests)
            ports |= pod.host_ports
        return cls(node.labels, node.taints, free, ports)


class Mismatch(NamedTuple):
    reason: str
    certain: bool = True
    lacks: str = ""  # the resource, where that is the reason


def mismatches(pod: ApiPod, shape: NodeShape) -> list[Mismatch]:
    by_term = [list(_label_mismatches(term, shape)) for term in pod.terms]
    nearest = min(by_term, key=distance, default=[Mismatch("its node affinity has no term")])
    doubts = [Mismatch(shape.doubt, certain=False)] if shape.doubt else []
    ports = [
        Mismatch(f"the host port {port} is taken") for port in pod.host_ports & shape.host_ports
    ]
    return [
        *nearest,
        *_taint_mismatches(pod, shape),
        *ports,
        *_resource_mismatches(pod, shape),
        *doubts,
    ]


def distance(found: list[Mismatch]) -> tuple[int, int]:
    return sum(mismatch.certain for mismatch in found), len(found)


def by_label(term: Term) -> dict[str, Term]:
    found: dict[str, list[Requirement]] = {}
    for rule in term:
        found.setdefault(rule.key, []).append(rule)
    return {key: tuple(rules) for key, rules in found.items()}


def _label_mismatches(term: Term, shape: NodeShape) -> Iterator[Mismatch]:
    for key, rules in by_label(term).items():
        selects = f"it selects {' and '.join(map(str, rules))}"
        allowed = shape.choices.get(key) or shape.bounds.get(key, ())
        if key in shape.labels:
            if not all(rule.allows(shape.labels[key]) for rule in rules):
                yield Mismatch(f"{selects}, and the label is {key}={shape.labels[key]}")
        elif not satisfiable(rules + allowed):
            choice = f"the choice is {' and '.join(map(str, allowed))}"
            yield Mismatch(f"{selects}, and {choice if allowed else 'no value is both'}")
        elif key in shape.choices or _implied(rules, allowed):
            continue
        elif shape.unspecified.fullmatch(key):
            yield Mismatch(f"{selects}, and that label's value is not given", certain=False)
        elif not all(rule.allows(None) for rule in rules):
            yield Mismatch(f"{selects}, and there is no label {key}{_suggestion(rules, shape)}")


def satisfiable(rules: Term) -> bool:
    """Return whether any value of one label, or its absence, meets all of these."""
    named = {value for rule in rules for value in rule.values}
    near = {str(int(value) + step) for value in named if value.isdecimal() for step in (-1, 1)}
    return any(all(rule.allows(value) for rule in rules) for value in ("?", None, *named, *near))


def _implied(rules: Term, bounds: Term) -> bool:
    """Return whether every value within the bounds meets the rules."""
    listed = (bound.values for bound in bounds if bound.operator == "In")
    return any(all(rule.allows(v) for rule in rules for v in values) for values in listed)


def _suggestion(rules: Term, shape: NodeShape) -> str:
    """Suggest the labels that the pod's author probably meant."""
    wanted = [value.lower() for rule in rules for value in rule.values if value not in ("", "true")]
    offered = [f"{key}={value}" for key, value in shape.labels.items()]
    offered += [str(rule) for term in {**shape.choices, **shape.bounds}.values() for rule in term]
    alike = [label for label in offered if any(value in label.lower() for value in wanted)]
    if not alike and _ABOUT_GPUS.search(rules[0].key):
        alike = [label for label in offered if _ABOUT_GPUS.search(label)]
    return f" (there is {', '.join(alike[:3])})" if alike else ""


def _taint_mismatches(pod: ApiPod, shape: NodeShape) -> Iterator[Mismatch]:
    for taint in shape.taints:
        if taint.effect == "PreferNoSchedule" or any(_tolerates(t, taint) for t in pod.tolerations):
            continue
        reason = f"it does not tolerate the taint {taint}"
        requested = "/" in taint.key and taint.key in pod.requests and taint.effect == "NoSchedule"
        if requested and shape.tolerates_requests is None:
            yield Mismatch(f"{reason}, unless the cluster has ExtendedResourceToleration", False)
        elif not (requested and shape.tolerates_requests):
            yield _untolerated(taint, reason, shape)


def _untolerated(taint: Taint, reason: str, shape: NodeShape) -> Mismatch:
    if not (taint.key in STARTUP_TAINTS or _PASSING_TAINT.fullmatch(taint.key)):
        return Mismatch(reason)
    if shape.lists_startup_taints:
        return Mismatch(f"{reason}, which belongs in startupTaints")
    if taint.key in STARTUP_TAINTS:
        reason += f", which the tuner lifts from a node with the label {PROFILE_LABEL}"
    if taint.key == STARTUP_TAINT:
        reason += ", and the autoscaler ignores only with --startup-taint"
    return Mismatch(reason, certain=False)


def _tolerates(toleration: Raw, taint: Taint) -> bool:
    if toleration.get("effect") not in (None, "", taint.effect):
        return False
    if toleration.get("operator") == "Exists":
        return toleration.get("key") in (None, "", taint.key)
    return (toleration.get("key"), text(toleration.get("value"))) == (taint.key, taint.value)


def _resource_mismatches(pod: ApiPod, shape: NodeShape) -> Iterator[Mismatch]:
    for name, asked in pod.requests.items():
        free = shape.free.get(name, 0)
        sure = max(0, min(free, shape.surely_free.get(name, free)))
        if asked <= sure:
            continue
        requests = f"it requests {_amount(name, asked)} of {name}"
        # A node with NVIDIA's GPUs may offer them under other names too, as with MIG.
        renamed = name.startswith("nvidia.com/") and shape.free.get(GPU)
        # Schedulers that share GPUs offer the same ones again, under their own domains.
        is_vendors_gpu = counts_gpus(name) and name.startswith(("nvidia.com/", "amd.com/"))
        cause = f" ({shape.causes[name]})" if name in shape.causes else ""
        if asked <= free:
            between = f"between {_amount(name, sure)} and {_amount(name, free)}"
            yield Mismatch(f"{requests}, and reserves and DaemonSets leave {between}{cause}", False)
        elif (
            shape.complete
            or name in shape.free
            or (is_vendors_gpu and GPU in shape.free and not renamed)
        ):
            there = f"{'at most ' if sure < free else ''}{_amount(name, max(free, 0))}"
            yield Mismatch(f"{requests}, and there is {there}{cause}", lacks=name)
        elif name != "pods":
            yield Mismatch(f"{requests}, and the amount on offer is not given{cause}", False)


def _amount(name: str, thousandths: int) -> str:
    in_bytes = name in ("memory", "ephemeral-storage") or name.startswith("hugepages")
    return f"{thousandths / 1000 / 2**30:.4g}Gi" if in_bytes else f"{thousandths / 1000:g}"
