"""The kinds of object that nodetune asks the API server for."""

from collections.abc import Mapping
from typing import Any

from lightkube.generic_resource import create_global_resource, create_namespaced_resource

# An object, or a part of one, in the API's own JSON.
Raw = Mapping[str, Any]


class Resource:
    """One kind of object, in one version of its API group."""

    def __init__(
        self, group: str, version: str, kind: str, plural: str, *, namespaced: bool = True
    ) -> None:
        self.plural, self.namespaced = plural, namespaced
        self._root = f"/apis/{group}/{version}" if group else f"/api/{version}"
        # With lightkube's typed classes, one object that they refuse would fail its whole list.
        create = create_namespaced_resource if namespaced else create_global_resource
        self.model: Any = create(group, version, kind, plural)

    def path(self, namespace: str | None) -> str:
        """Return the path of the collection: in one namespace, or else in the whole cluster."""
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{self._root}{scope}/{self.plural}"


CONFIG_MAPS = Resource("", "v1", "ConfigMap", "configmaps")
EVENTS = Resource("", "v1", "Event", "events")
NODES = Resource("", "v1", "Node", "nodes", namespaced=False)
PODS = Resource("", "v1", "Pod", "pods")
VOLUME_CLAIMS = Resource("", "v1", "PersistentVolumeClaim", "persistentvolumeclaims")
VOLUMES = Resource("", "v1", "PersistentVolume", "persistentvolumes", namespaced=False)
DEPLOYMENTS = Resource("apps", "v1", "Deployment", "deployments")
STATEFUL_SETS = Resource("apps", "v1", "StatefulSet", "statefulsets")
LEASES = Resource("coordination.k8s.io", "v1", "Lease", "leases")
DISRUPTION_BUDGETS = Resource("policy", "v1", "PodDisruptionBudget", "poddisruptionbudgets")
PRIORITY_CLASSES = Resource(
    "scheduling.k8s.io", "v1", "PriorityClass", "priorityclasses", namespaced=False
)
# Which version is served depends on the cluster's. The newest comes first.
RESOURCE_CLAIMS = [
    Resource("resource.k8s.io", version, "ResourceClaim", "resourceclaims")
    for version in ("v1", "v1beta2", "v1beta1")
]
