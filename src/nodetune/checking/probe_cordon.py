"""Keeps the scheduler off a Node while the pod probe runs there.

The kubelet evicts tenants to admit the probe's static pods, and the scheduler does not know of
those until they run. So the Node is cordoned first, and only then is its room judged.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from nodetune.checking import probe_calls
from nodetune.checking.calls import CheckCall, HostConnection
from nodetune.fleet.connectors.addressing import CONTEXT_VARIABLE
from nodetune.fleet.rollout.cluster import PROBE_ANNOTATION, Cluster, ClusterNode, NodePatch, match
from nodetune.fleet.rollout.drain import wait
from nodetune.model.errors import NodetuneError, Unreachable
from nodetune.node.function import R
from nodetune.node.linux.reads import Reads
from nodetune.node.platform import Platform
from nodetune.node.snapshots import live

Say = Callable[[str], object]
# For a pod that the scheduler had already placed, and has yet to bind.
_SETTLE_S = 3
_LIFT_PATIENCE_S = 20
# Longer than any probe, with the time to stop it.
_LASTS_S = 900


class ProbeCordons:
    """Runs the pod probes of one run. It asks the cluster only once a host needs a cordon."""

    def __init__(self) -> None:
        self._listing = threading.Lock()
        self._listed: tuple[Cluster, list[ClusterNode]] | None = None

    def run(self, connection: HostConnection, probe: CheckCall[R], *, say: Say, on_left: Say) -> R:
        """Make the probe's call under a cordon. `on_left` is told of a cordon that remains."""
        cordon = _Cordon(*self._find(connection))
        may_be_running = False
        try:
            say(f"cordoning the Node {cordon.name} for the pod probe")
            _uninterrupted(cordon.take)
            time.sleep(_SETTLE_S)
            arguments = {**probe.call.arguments, "bound": cordon.requests()}
            call = probe.call.function.bind(**arguments)
            may_be_running = True
            try:
                result = connection(replace(probe, call=call, needs_cordon=False))
            except NodetuneError as error:
                may_be_running = isinstance(error, Unreachable)
                raise
            may_be_running = False
            return result
        finally:
            try:
                # The probe outlives its connection, and must not outlive the cordon.
                if may_be_running and cordon.is_ours:
                    say(f"stopping the pod probe; the Node {cordon.name} is cordoned until then")
                    with contextlib.suppress(NodetuneError):
                        may_be_running = connection(probe_calls.STOP).status != 0
                if not may_be_running:
                    _uninterrupted(cordon.lift)
            finally:
                if cordon.is_ours or cordon.is_abandoned:
                    on_left(cordon.describe_remains())

    def _find(self, connection: HostConnection) -> tuple[Cluster, str]:
        # Its identity is in every snapshot, so no knob's files are asked for.
        host = Platform(connection(CheckCall(live.snapshot.bind(Reads()))))
        try:
            with self._listing:
                if self._listed is None:
                    cluster = Cluster(None, os.environ.get(CONTEXT_VARIABLE))
                    self._listed = cluster, cluster.nodes()
            cluster, nodes = self._listed
            return cluster, match(nodes, host).name
        except NodetuneError as error:
            raise NodetuneError(f"its Node cannot be cordoned: {error}") from None


class _Cordon:
    """One Node's cordon. Its annotation says when it expires, and tells it from any other."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self._cluster, self.name = cluster, name
        self._mark = f"{time.time() + _LASTS_S:.6f}"
        self.is_ours = False  # or may be: a request that failed can still have taken effect
        self.is_abandoned = False  # by an earlier run
        self._obstacle = "the probe may still be running"

    def take(self) -> None:
        """Cordon the Node, unless someone has."""

        def change(node: ClusterNode) -> NodePatch | None:
            self.is_ours = node.annotations.get(PROBE_ANNOTATION) == self._mark
            if self.is_ours:
                return None
            if not node.unschedulable:
                self.is_ours = True
                return NodePatch({PROBE_ANNOTATION: self._mark}, {"unschedulable": True})
            if node.in_probe:  # that run would lift it under our probe
                raise NodetuneError(f"another verify has cordoned the Node {self.name}")
            # Since then, someone may have made the cordon their own.
            self.is_abandoned = PROBE_ANNOTATION in node.annotations
            return None

        self._cluster.update(self.name, change, f"cordon the Node {self.name}")

    def requests(self) -> dict[str, int]:
        """Return what the Node's pods ask for, with those that its kubelet has yet to start."""
        pods = self._cluster.list_pods(self.name)
        return {
            "pods": len(pods),
            "millicpus": sum(pod.millicpus for pod in pods),
            "memory": sum(pod.memory for pod in pods),
        }

    def lift(self) -> None:
        def change(node: ClusterNode) -> NodePatch | None:
            if node.annotations.get(PROBE_ANNOTATION) != self._mark:
                return None  # it never took effect, or a rollout has taken it over
            return NodePatch({PROBE_ANNOTATION: None}, {"unschedulable": None})

        def failure() -> str | None:
            try:
                self._cluster.update(self.name, change, "uncordon it")
            except NodetuneError as error:
                return str(error)
            return None

        if self.is_ours:
            self._obstacle = wait(failure, _LIFT_PATIENCE_S, lambda message: None) or ""
            self.is_ours = bool(self._obstacle)

    def describe_remains(self) -> str:
        why = "an earlier verify was killed" if self.is_abandoned else self._obstacle
        return (
            f"the Node {self.name} may still be cordoned for the pod probe: {why}; run `kubectl "
            f"uncordon {self.name}` and `kubectl annotate node {self.name} {PROBE_ANNOTATION}-`"
        )


def _uninterrupted(step: Callable[[], None]) -> None:
    """Run a step to its end, also where Ctrl-C comes meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step).result()
