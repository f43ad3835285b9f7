"""Reads the NodePools of Karpenter and of EKS Auto Mode."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from nodetune.cluster.check import instances, node_classes
from nodetune.cluster.check.group import (
    ARCH,
    OF_ANY_NODE,
    OF_RUNNING_NODES,
    OS,
    ZONE,
    ZONE_ID,
    NodeGroup,
    read_taints,
    without_taints,
)
from nodetune.cluster.check.instances import TYPE_LABEL
from nodetune.cluster.check.node_classes import CAPACITY_TYPE, NodeClass
from nodetune.cluster.fit import NodeShape, by_label, satisfiable
from nodetune.cluster.objects import GPU, Requirement, Term, milli, text
from nodetune.kube.resources import Raw
from nodetune.model.node_labels import PROFILE_LABEL, STARTUP_TAINTS

Classes = dict[str, dict[str, NodeClass]]  # by kind and name
_AUTO_MODE = "eks.amazonaws.com"
# The domain of a provider's labels, by the kind of its node class.
_DOMAINS = {
    node_classes.EC2: "karpenter.k8s.aws",
    node_classes.AUTO_MODE: _AUTO_MODE,
    "AKSNodeClass": "karpenter.azure.com",
}
_AWS_DOMAINS = (_DOMAINS[node_classes.EC2], _AUTO_MODE)
# Karpenter picks these apart from the instance type.
_OF_AN_OFFERING = (ZONE, ZONE_ID, "topology.kubernetes.io/region", CAPACITY_TYPE)
_ALIASES = {
    "beta.kubernetes.io/arch": ARCH,
    "beta.kubernetes.io/os": OS,
    "beta.kubernetes.io/instance-type": TYPE_LABEL,
}
_CRITICAL_ONLY = {"key": "CriticalAddonsOnly", "effect": "NoSchedule"}


def read(pool: Raw, classes: Classes) -> NodeGroup:
    name, template = text((pool["metadata"] or {}).get("name")), pool["spec"]["template"]
    if not name:
        raise KeyError("name")
    spec = template.get("spec") or {}
    own = Requirement.equal((template.get("metadata") or {}).get("labels"))
    rules = (*map(Requirement.read, spec.get("requirements") or []), *own)
    rules = tuple(rule._replace(key=_ALIASES.get(rule.key, rule.key)) for rule in rules)
    domain, node_class = _node_class(spec, rules, classes)
    rules += node_class.requirements
    labels = {"karpenter.sh/nodepool": name} | {rule.key: rule.values[0] for rule in own}
    any_type = replace(
        _any_type(labels, rules, domain), taints=tuple(read_taints(spec.get("taints")))
    )
    limits, shapes = milli(pool["spec"].get("limits")), [any_type]
    if domain in _AWS_DOMAINS:
        known = _known_types(any_type, rules, domain, limits, node_class)
        shapes = [*known, *_other_types(any_type, rules, domain, node_class)]
    barred = {resource: 0 for resource, most in limits.items() if not most}
    replicas = pool["spec"].get("replicas")
    is_possible = all(map(satisfiable, [*any_type.choices.values(), *any_type.bounds.values()]))
    if replicas == 0 or barred.keys() & {"cpu", "memory", "nodes"} or not is_possible:
        return NodeGroup(name, [], [])
    doubt = node_class.settings.doubt or _doubt(pool, len(shapes))
    shapes = [replace(s, free={**s.free, **barred}, doubt=s.doubt or doubt) for s in shapes]
    shapes = [offering for shape in shapes for offering in _by_capacity_type(shape)]
    late = re.compile(f"{any_type.unspecified.pattern}|{OF_RUNNING_NODES}")
    lifted = STARTUP_TAINTS if PROFILE_LABEL in labels else ()
    new = [replace(shape, lists_startup_taints=True) for shape in shapes]
    running = [without_taints(replace(shape, unspecified=late), lifted) for shape in shapes]
    return NodeGroup(name, new, running, bool(replicas))


def _node_class(spec: Raw, rules: Term, classes: Classes) -> tuple[str | None, NodeClass]:
    """Return the domain of a pool's provider, and the pool's node class."""
    reference = spec.get("nodeClassRef") or {}
    named = {rule.key.partition("/")[0] for rule in rules}
    likeliest = next((kind for kind, domain in _DOMAINS.items() if domain in named), None)
    kind, name = reference.get("kind", likeliest or node_classes.EC2), reference.get("name", "")
    given = classes.get(kind, {})
    found = given.get(name) or node_classes.read(kind, None)
    # Auto Mode brings a default class of its own.
    if given and name not in given and kind == node_classes.EC2:
        found.settings.doubts.append(f"its {kind} {name} is not among those in the files")
    if spec.get("kubelet"):  # where v1beta1 has it
        found = replace(found, settings=replace(found.settings, kubelet=spec["kubelet"]))
    return _DOMAINS.get(kind), found


def _doubt(pool: Raw, types: int) -> str:
    requirements = (pool["spec"]["template"].get("spec") or {}).get("requirements") or []
    if node_classes.is_not_ready(pool):
        return "it is not Ready"
    if pool["spec"].get("replicas") and types > 1:
        return "it has a fixed number of nodes, whose type was not chosen for this pod"
    if any(int(rule.get("minValues") or 0) > 1 for rule in requirements):
        return "its minValues were not judged"
    return ""


def _by_capacity_type(shape: NodeShape) -> Iterator[NodeShape]:
    """Set reserved capacity apart, since a reservation is for one instance type and zone."""
    allowed = shape.choices.get(CAPACITY_TYPE, ())
    if not (allowed and all(rule.allows("reserved") for rule in allowed)):
        yield shape
        return
    others = (*allowed, Requirement(CAPACITY_TYPE, "NotIn", ("reserved",)))
    if satisfiable(others):
        yield replace(shape, choices={**shape.choices, CAPACITY_TYPE: others})
    doubt = shape.doubt or "the instance types of its reservations are not given"
    yield replace(shape, labels={**shape.labels, CAPACITY_TYPE: "reserved"}, doubt=doubt)


def built_in(name: str) -> NodeGroup:
    """Return one of the two pools that EKS Auto Mode can bring."""
    system = name == "system"
    allowed = {
        f"{_AUTO_MODE}/instance-category": ["c", "m", "r"],
        CAPACITY_TYPE: ["on-demand"],
        ARCH: ["amd64", "arm64"] if system else ["amd64"],
    }
    spec = {
        "nodeClassRef": {"kind": node_classes.AUTO_MODE},
        "requirements": [{"key": k, "operator": "In", "values": v} for k, v in allowed.items()],
        "taints": [_CRITICAL_ONLY] if system else [],
    }
    return read({"metadata": {"name": name}, "spec": {"template": {"spec": spec}}}, {})


def _any_type(labels: dict[str, str], rules: Term, domain: str | None) -> NodeShape:
    """Return what all of a pool's nodes have in common."""
    of_provider = (
        rf"{re.escape(domain)}/.*" if domain in _AWS_DOMAINS else r".*(karpenter|azure|google).*"
    )
    unspecified = re.compile(rf"{OF_ANY_NODE}|karpenter\.sh/.*|{of_provider}")
    by_key = by_label(rules)
    labels[OS] = "linux" if all(rule.allows("linux") for rule in by_key.get(OS, ())) else "windows"
    if domain == _AUTO_MODE:
        labels[f"{_AUTO_MODE}/compute-type"] = "auto"
    listed = {rule.key for rule in rules if rule.operator == "In" and rule.key in _OF_AN_OFFERING}
    chosen = {key for key in by_key if key in listed or not unspecified.fullmatch(key)}
    return NodeShape(
        labels=labels,
        taints=(),
        free={},
        complete=False,
        choices={key: term for key, term in by_key.items() if key in chosen},
        bounds={key: term for key, term in by_key.items() if key not in chosen},
        unspecified=unspecified,
        tolerates_requests=True if domain == _AUTO_MODE else None,
    )


def _known_types(
    any_type: NodeShape, rules: Term, domain: str, limits: Mapping[str, int], node_class: NodeClass
) -> Iterator[NodeShape]:
    for name, kind in instances.TYPES.items():
        labels = {f"{domain}/{key}": value for key, value in kind.properties.items()}
        labels |= {TYPE_LABEL: name, ARCH: "amd64"}
        allowed = all(rule.allows(labels[rule.key]) for rule in rules if rule.key in labels)
        if not (allowed and node_class.allows(kind)):
            continue
        capacity = node_class.settings.capacity(kind)
        if any(capacity.get(resource, 0) > most for resource, most in limits.items()):
            continue
        labels |= any_type.labels
        labels |= {alias: labels[key] for alias, key in _ALIASES.items()}
        of_provider = [r for r in rules if r.key.startswith(f"{domain}/")]
        unjudged = [rule for rule in of_provider if rule.key not in labels]
        doubt = f"{name} is not known to meet {unjudged[0]}" if unjudged else ""
        yield replace(
            any_type, labels=labels, doubt=doubt, **node_class.settings.room(kind)._asdict()
        )


def _other_types(
    any_type: NodeShape, rules: Term, domain: str, node_class: NodeClass
) -> list[NodeShape]:
    """Return a template for the types that the pool allows and our table lacks, if it has any."""
    known = {
        TYPE_LABEL: set(instances.TYPES),
        f"{domain}/instance-family": {kind.family for kind in instances.TYPES.values()},
        f"{domain}/instance-category": set(),
    }
    others = [set(r.values) - known[r.key] for r in rules if r.operator == "In" and r.key in known]
    if not all(others):
        return []
    without_gpus = any(all(map(instances.has_no_gpu, names)) for names in others)
    room = node_class.settings.room(None)
    if without_gpus:
        room.free[GPU] = 0
    return [replace(any_type, **room._asdict())]
