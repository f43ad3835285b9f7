"""Reads the NodePools of Karpenter and of EKS Auto Mode."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from nodetune.cluster import instances
from nodetune.cluster.fit import Shape
from nodetune.cluster.group import ARCH, OF_ANY_NODE, OF_RUNNING_NODES, OS, ZONE, Group, read_taints
from nodetune.cluster.instances import TYPE_LABEL
from nodetune.cluster.objects import GPU, Raw, Requirement, Term, milli, text

_AUTO_MODE, _CAPACITY_TYPE = "eks.amazonaws.com", "karpenter.sh/capacity-type"
# The domain of a provider's labels, by the kind of its node class.
_DOMAINS = {
    "EC2NodeClass": "karpenter.k8s.aws",
    "NodeClass": _AUTO_MODE,
    "AKSNodeClass": "karpenter.azure.com",
}
_AWS_DOMAINS = (_DOMAINS["EC2NodeClass"], _AUTO_MODE)
# Karpenter picks these apart from the instance type.
_OF_AN_OFFERING = (
    ZONE,
    "topology.k8s.aws/zone-id",
    "topology.kubernetes.io/region",
    _CAPACITY_TYPE,
)
_ALIASES = {
    "beta.kubernetes.io/arch": ARCH,
    "beta.kubernetes.io/os": OS,
    "beta.kubernetes.io/instance-type": TYPE_LABEL,
}
_CRITICAL_ONLY = {"key": "CriticalAddonsOnly", "effect": "NoSchedule"}


def read(pool: Raw, node_classes: Mapping[str, Raw]) -> Group:
    name, template = text((pool["metadata"] or {}).get("name")), pool["spec"]["template"]
    if not name:
        raise KeyError("name")
    spec = template.get("spec") or {}
    reference = spec.get("nodeClassRef") or {}
    own = Requirement.equal((template.get("metadata") or {}).get("labels"))
    rules = (*map(Requirement.read, spec.get("requirements") or []), *own)
    rules = tuple(rule._replace(key=_ALIASES.get(rule.key, rule.key)) for rule in rules)
    named = {rule.key.partition("/")[0] for rule in rules}
    likeliest = next((kind for kind, domain in _DOMAINS.items() if domain in named), "EC2NodeClass")
    domain = _DOMAINS.get(reference.get("kind", likeliest))
    labels = {"karpenter.sh/nodepool": name} | {rule.key: rule.values[0] for rule in own}
    any_type = replace(
        _any_type(labels, rules, domain), taints=tuple(read_taints(spec.get("taints")))
    )
    kubelet = spec.get("kubelet") or node_classes.get(reference.get("name", ""), {}).get("kubelet")
    if domain == _AUTO_MODE:
        kubelet = {"maxPods": 110}
    limits, shapes = milli(pool["spec"].get("limits")), [any_type]
    if domain in _AWS_DOMAINS:
        known = _known_types(any_type, rules, domain, limits, kubelet or {})
        shapes = [*known, *_other_types(any_type, rules, domain)]
    barred = {resource: 0 for resource, most in limits.items() if not most}
    replicas = pool["spec"].get("replicas")
    if replicas == 0 or barred.keys() & {"cpu", "memory", "nodes"}:
        return Group(name, [], [])
    doubt = ""
    if replicas and shapes[1:]:
        doubt = "it has a fixed number of nodes, whose type was not chosen for this pod"
    elif any(int(rule.get("minValues") or 0) > 1 for rule in spec.get("requirements") or []):
        doubt = "its minValues were not judged"
    new = [replace(s, free={**s.free, **barred}, doubt=s.doubt or doubt) for s in shapes]
    late = re.compile(f"{any_type.unspecified.pattern}|{OF_RUNNING_NODES}")
    return Group(name, new, [replace(shape, unspecified=late) for shape in new], bool(replicas))


def built_in(name: str) -> Group:
    """Return one of the two pools that EKS Auto Mode can bring."""
    system = name == "system"
    allowed = {
        f"{_AUTO_MODE}/instance-category": ["c", "m", "r"],
        _CAPACITY_TYPE: ["on-demand"],
        ARCH: ["amd64", "arm64"] if system else ["amd64"],
    }
    spec = {
        "nodeClassRef": {"kind": "NodeClass"},
        "requirements": [{"key": k, "operator": "In", "values": v} for k, v in allowed.items()],
        "taints": [_CRITICAL_ONLY] if system else [],
    }
    return read({"metadata": {"name": name}, "spec": {"template": {"spec": spec}}}, {})


def _any_type(labels: dict[str, str], rules: Term, domain: str | None) -> Shape:
    """Return what all of a pool's nodes have in common."""
    of_provider = (
        rf"{re.escape(domain)}/.*" if domain in _AWS_DOMAINS else r".*(karpenter|azure|google).*"
    )
    unspecified = re.compile(rf"{OF_ANY_NODE}|karpenter\.sh/.*|{of_provider}")
    by_key = {rule.key: tuple(r for r in rules if r.key == rule.key) for rule in rules}
    labels[OS] = "linux" if all(rule.allows("linux") for rule in by_key.get(OS, ())) else "windows"
    if domain == _AUTO_MODE:
        labels[f"{_AUTO_MODE}/compute-type"] = "auto"
    listed = {rule.key for rule in rules if rule.operator == "In" and rule.key in _OF_AN_OFFERING}
    chosen = {key for key in by_key if key in listed or not unspecified.fullmatch(key)}
    return Shape(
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
    any_type: Shape, rules: Term, domain: str, limits: Mapping[str, int], kubelet: Raw
) -> Iterator[Shape]:
    for name, kind in instances.TYPES.items():
        labels = {f"{domain}/{key}": value for key, value in kind.properties.items()}
        labels |= {TYPE_LABEL: name, ARCH: "amd64"}
        allowed = all(rule.allows(labels[rule.key]) for rule in rules if rule.key in labels)
        if not allowed or any(kind.capacity.get(r, 0) > most for r, most in limits.items()):
            continue
        labels |= any_type.labels
        labels |= {alias: labels[key] for alias, key in _ALIASES.items()}
        unjudged = [r for r in rules if r.key.startswith(f"{domain}/inst") and r.key not in labels]
        doubt = f"{name} is not known to meet {unjudged[0]}" if unjudged else ""
        most, least = kind.room(kubelet)
        yield replace(any_type, labels=labels, free=most, surely_free=least, doubt=doubt)


def _other_types(any_type: Shape, rules: Term, domain: str) -> list[Shape]:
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
    return [replace(any_type, free={GPU: 0} if without_gpus else {})]
