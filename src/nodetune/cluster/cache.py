"""The cluster's objects, kept in memory by watches."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from nodetune.cluster.claims import Claim
from nodetune.cluster.informer import Informer
from nodetune.cluster.objects import ApiNode, ApiPod, DisruptionBudget
from nodetune.cluster.reclaim.idleness import Policy
from nodetune.cluster.reclaim.record import LEASE, Record
from nodetune.kube import resources
from nodetune.kube.client import Client

_UNENDED = "status.phase!=Succeeded,status.phase!=Failed"


class Cache:
    def __init__(self, client: Client, namespace: str) -> None:
        self.nodes = Informer(client, [resources.NODES], ApiNode.read)
        self.pods = Informer(
            client, [resources.PODS], ApiPod.read, fields=_UNENDED, unreadable=ApiPod.unknown
        )
        self.policies = Informer(client, [resources.PRIORITY_CLASSES], Policy.read)
        self.budgets = Informer(client, [resources.DISRUPTION_BUDGETS], DisruptionBudget.read)
        self._claims = Informer(client, resources.RESOURCE_CLAIMS, Claim.read, optional=True)
        self._leases = Informer(
            client,
            [resources.LEASES],
            Record.read,
            namespace=namespace,
            fields=f"metadata.name={LEASE}",
        )
        self._informers = (
            *(self.nodes, self.policies, self.budgets),
            *(self._claims, self._leases, self.pods),
        )
        self._by_node: dict[str, dict[str, ApiPod]] = {}
        self.pods.on_change = self._index
        self.on_gpu_pods_changed: Callable[[str], None] = lambda node: None

    def start(self) -> None:
        for informer in self._informers:
            informer.start()

    @property
    def stale(self) -> list[str]:
        """The kinds of object whose changes may have been missed."""
        return [informer.name for informer in self._informers if not informer.fresh]

    @property
    def record(self) -> Record:
        return next(iter(self._leases.all()), Record())

    def pods_on(self, node: str) -> list[ApiPod]:
        return list(self._by_node.get(node, {}).values())

    def expected(self, record: Record) -> dict[str, list[ApiPod]]:
        """Return, by node, the unbound pods for which GPUs are being freed there."""
        coming: dict[str, list[ApiPod]] = {}
        for hold in record.holding(time.time()):
            if (pod := self.pods.items.get(hold.uid)) and not pod.node:
                coming.setdefault(hold.node, []).append(pod)
        return coming

    def gpu_pods(self) -> list[ApiPod]:
        return [pod for pod in self.with_claims(self.pods.all()) if pod.gpus]

    def with_claims(self, pods: Iterable[ApiPod]) -> list[ApiPod]:
        """Count the GPUs that the pods have through ResourceClaims."""
        gpus = {(claim.namespace, claim.name): claim.gpus for claim in self._claims.all()}
        return [
            replace(pod, claimed_gpus=sum(gpus.get((pod.namespace, n), 0) for n in {*pod.claims}))
            if pod.claims
            else pod
            for pod in pods
        ]

    def policy_of(self, pod: ApiPod) -> Policy | None:
        return self.policies.items.get(pod.priority_class)

    def _index(self, old: ApiPod | None, new: ApiPod | None) -> None:
        if new and new.node:
            self._by_node.setdefault(new.node, {})[new.uid] = new
        elif old and old.node:
            del self._by_node[old.node][old.uid]
            if not self._by_node[old.node]:
                del self._by_node[old.node]
        pod = new or old
        if pod and pod.gpus and (old and old.node) != (new and new.node) and pod.node:
            self.on_gpu_pods_changed(pod.node)
