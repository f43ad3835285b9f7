"""Reads the cluster autoscaler's node groups: ours, eksctl's, and the listings of AWS and GKE."""

import difflib
import re
from dataclasses import replace
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, NonNegativeInt, model_validator
from pydantic.alias_generators import to_camel

from nodetune.cluster.check import cloud_settings, instances
from nodetune.cluster.check.group import (
    ARCH,
    OF_ANY_NODE,
    OF_RUNNING_NODES,
    OS,
    ZONE,
    NodeGroup,
    read_taints,
    without_taints,
)
from nodetune.cluster.check.instances import EFA, TYPE_LABEL
from nodetune.cluster.check.node_settings import STORAGE, NodeSettings, Room
from nodetune.cluster.fit import ANYTHING, NodeShape
from nodetune.cluster.objects import GPU, Taint, milli, text
from nodetune.kube.resources import Raw
from nodetune.model.node_labels import PROFILE_LABEL, STARTUP_TAINT, STARTUP_TAINTS

_TEMPLATE_TAG = "k8s.io/cluster-autoscaler/node-template/"
_OF_THE_CLOUD = (
    r"(eks\.amazonaws\.com|alpha\.eksctl\.io|kubernetes\.azure\.com|[^/]+\.gke\.io)/.*"
    r"|cloud\.google\.com/(?!gke-accelerator$).*|node-lifecycle|agentpool"
)
_UNSPECIFIED = re.compile(f"{OF_ANY_NODE}|{_OF_THE_CLOUD}")
_UNSPECIFIED_WHEN_RUNNING = re.compile(f"{_UNSPECIFIED.pattern}|{OF_RUNNING_NODES}")
_EKSCTL_DEFAULT_SIZE = 2
_NOT_THE_FIRST = "the autoscaler goes by its first type and zone alone"
_Text = Annotated[str, BeforeValidator(text)]


class _GroupSpec(BaseModel, alias_generator=to_camel):
    """A node group in our own format, to which the clouds' formats are converted."""

    name: _Text
    min_size: NonNegativeInt = 0
    max_size: NonNegativeInt = 1
    labels: dict[str, _Text] = {}
    running_labels: dict[str, _Text] = {}
    tags: dict[str, _Text] = {}
    taints: Annotated[list[Taint], BeforeValidator(read_taints)] = []
    resources: Annotated[dict[str, int], BeforeValidator(milli)] = {}
    instance_type: str = ""
    instance_types: list[str] = []
    availability_zones: tuple[str, ...] = ()
    desired_capacity: object = None

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, given: Raw) -> Raw:
        merged = {**given, **(given.get("instancesDistribution") or {})}
        return {key: value for key, value in merged.items() if value not in (None, "", [], {})}

    def template_tags(self, kind: str) -> dict[str, str]:
        prefix = f"{_TEMPLATE_TAG}{kind}/"
        return {k.removeprefix(prefix): v for k, v in self.tags.items() if k.startswith(prefix)}

    def room(self, instance_type: str, settings: NodeSettings) -> Room:
        room = settings.room(None if self.resources else instances.TYPES.get(instance_type))
        if self.resources or instances.has_no_gpu(instance_type):
            room.free.update({GPU: 0} | self.resources)
        if self.resources:
            return room
        # A tag can promise more GPUs, which sharing provides, but no more of anything else.
        for name, amount in milli(self.template_tags("resources")).items():
            if name not in room.surely_free or amount < room.free[name]:
                room.free[name], room.causes[name] = amount, "a tag says so"
        return room

    def lacks_tag(self, resource: str) -> str:
        """Say so where the autoscaler's idea of a first node has none of a resource."""
        if self.min_size or resource in self.template_tags("resources"):
            return ""
        tag = f"{_TEMPLATE_TAG}resources/{resource}"
        return f"to scale from zero, the autoscaler needs the tag {tag}"


def own(given: Raw) -> NodeGroup:
    keys = [to_camel(name) for name in _GroupSpec.model_fields]
    for key in given.keys() - keys:
        [nearest] = difflib.get_close_matches(key, keys, n=1, cutoff=0)
        raise ValueError(f"a node group has no key {key}; did you mean {nearest}?")
    return _group(_GroupSpec.model_validate(given), NodeSettings())


def from_eksctl(given: Raw, cluster: Raw, *, managed: bool) -> NodeGroup:
    """Read one group of a ClusterConfig. `cluster` is the file's metadata."""
    size = given.get("desiredCapacity")
    default = {"minSize": _EKSCTL_DEFAULT_SIZE if size is None else size}
    tags = {**(cluster.get("tags") or {}), **(given.get("tags") or {})}
    spec = _GroupSpec.model_validate({**default, **given, "tags": tags})
    spec.labels["alpha.eksctl.io/nodegroup-name"] = spec.name
    if cluster.get("name"):
        spec.labels["alpha.eksctl.io/cluster-name"] = text(cluster["name"])
    if text(given.get("amiFamily")).startswith("Windows"):
        spec.labels[OS] = "windows"
    if managed:
        spec.labels["eks.amazonaws.com/nodegroup"] = spec.name
        if not given.get("instanceMarketOptions"):
            capacity_type = "SPOT" if given.get("spot") else "ON_DEMAND"
            spec.labels["eks.amazonaws.com/capacityType"] = capacity_type
    elif not given.get("propagateASGTags"):
        # The autoscaler knows only the tags of a group that eksctl makes without EKS's help.
        spec.labels, spec.running_labels = {}, spec.labels
    settings = cloud_settings.of_eksctl(given, spec.instance_types)
    group = _group(spec, settings, tolerates_requests=True)
    warnings = []
    if not (spec.min_size or size or "maxSize" in given):
        warnings.append(f"{spec.name} has no maxSize, for which eksctl then takes 0")
    if given.get("efaEnabled") and spec.lacks_tag(EFA):
        warnings.append(f"{spec.name} has EFAs, and {spec.lacks_tag(EFA)}")
    group = replace(group, warnings=tuple(warnings))
    if given.get("launchTemplate") or given.get("overrideBootstrapCommand"):
        return replace(group, running=[replace(s, unspecified=ANYTHING) for s in group.running])
    return group


def from_aws(given: Raw) -> NodeGroup:
    template = (given.get("MixedInstancesPolicy") or {}).get("LaunchTemplate") or {}
    sources = template.get("Overrides") or given.get("Instances") or []
    spec = _GroupSpec.model_validate(
        {
            "name": given["AutoScalingGroupName"],
            "minSize": given.get("MinSize"),
            "maxSize": given.get("MaxSize", 1),
            "availabilityZones": given.get("AvailabilityZones"),
            "instanceTypes": [*{s["InstanceType"]: 0 for s in sources if "InstanceType" in s}],
            "tags": {tag["Key"]: tag["Value"] for tag in given.get("Tags") or []},
        }
    )
    group = _group(spec, cloud_settings.of_aws(given))
    if "eks:nodegroup-name" in spec.tags:
        doubt = "EKS manages it, and the listing does not show its labels and taints"
        shapes = [
            replace(s, unspecified=ANYTHING, doubt=doubt, tolerates_requests=True)
            for s in group.new
        ]
        return replace(group, new=shapes, running=shapes)
    if spec.min_size or given.get("Instances"):
        # Its nodes get their labels from a launch template, which the listing does not show.
        return replace(group, running=[replace(s, unspecified=ANYTHING) for s in group.running])
    return group


def from_gke(pool: Raw) -> NodeGroup:
    config, scaling = pool["config"], pool.get("autoscaling") or {}
    labels = {"cloud.google.com/gke-nodepool": pool["name"], **(config.get("labels") or {})}
    settings, gpus, shares = cloud_settings.of_gke(pool), 0, 1
    for accelerator in config.get("accelerators") or []:
        labels["cloud.google.com/gke-accelerator"] = accelerator["acceleratorType"]
        gpus = int(accelerator["acceleratorCount"])
        shares = cloud_settings.most_shares(accelerator)
    fewest = scaling.get("minNodeCount") or scaling.get("totalMinNodeCount")
    spec = _GroupSpec.model_validate(
        {
            "name": pool["name"],
            "minSize": fewest if scaling.get("enabled") else pool.get("initialNodeCount"),
            "instanceType": config["machineType"],
            "labels": labels,
            "taints": config.get("taints"),
            "resources": {GPU: gpus * shares},
        }
    )
    if "autoscaling" in pool and not (scaling.get("enabled") or spec.min_size):
        settings.doubts.append("it has no autoscaling, and may have no node")
    room = spec.room(spec.instance_type, settings)
    if shares > 1:
        cause = "a pod may be refused more than one part of a shared or partitioned GPU"
        room.set(GPU, room.free[GPU], 1000, cause)
    group = _group(spec, settings, tolerates_requests=True)
    # Each of its zones is a group of its own to the autoscaler.
    zones = [{ZONE: text(zone)} for zone in pool.get("locations") or []] or [{}]
    new, running = (
        [replace(shape, labels={**shape.labels, **zone}, **room._asdict()) for zone in zones]
        for [shape] in (group.new, group.running)
    )
    return replace(group, new=new, running=running)


def _group(
    spec: _GroupSpec, settings: NodeSettings, tolerates_requests: bool | None = None
) -> NodeGroup:
    if not spec.max_size:
        return NodeGroup(spec.name, [], [])
    taints = tuple(dict.fromkeys([*spec.taints, *read_taints(spec.template_tags("taint"))]))
    new: list[NodeShape] = []
    for kind in spec.instance_types or [spec.instance_type]:
        room = spec.room(kind, settings)
        if STORAGE in room.surely_free and spec.lacks_tag(STORAGE):
            cause = f"{room.causes[STORAGE]}; {spec.lacks_tag(STORAGE)}"
            room.set(STORAGE, room.free[STORAGE], 0, cause)
        for zone in spec.availability_zones or [""]:
            own = {TYPE_LABEL: kind, ZONE: zone, ARCH: "amd64" if kind in instances.TYPES else ""}
            labels = {OS: "linux"} | {key: value for key, value in own.items() if value}
            shape = NodeShape(
                labels=labels | spec.labels | spec.template_tags("label"),
                taints=taints,
                complete=False,
                unspecified=_UNSPECIFIED,
                tolerates_requests=tolerates_requests,
                doubt=_NOT_THE_FIRST if new else settings.doubt,
                **room._asdict(),
            )
            new.append(shape)
    running = [
        replace(
            s, labels={**s.labels, **spec.running_labels}, unspecified=_UNSPECIFIED_WHEN_RUNNING
        )
        for s in new
    ]
    if PROFILE_LABEL in running[0].labels:
        # The tuner lifts both. The autoscaler ignores the second without being told to.
        running = [without_taints(shape, STARTUP_TAINTS) for shape in running]
        new = [without_taints(shape, set(STARTUP_TAINTS) - {STARTUP_TAINT}) for shape in new]
    return NodeGroup(spec.name, new, running, spec.min_size > 0)
