"""Looks at whether a node has its network, starts a container and runs its kubelet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.apply.trial import api_server, container
from nodetune.node.knobs.boot.trial_boot import Baseline
from nodetune.node.kubelet.config import Kubelet
from nodetune.node.linux import commands
from nodetune.node.linux.network import Network
from nodetune.node.linux.tree import Tree
from nodetune.node.platform import Platform
from nodetune.node.pods.container import containers


@dataclass
class Findings:
    """With neither list filled, the node is useful."""

    faults: list[str] = field(default_factory=list)  # local evidence against the new arguments
    awaited: list[str] = field(default_factory=list)  # what is unproven, for a cause elsewhere

    def __str__(self) -> str:
        return "; ".join([*self.faults, *self.awaited])


class Evidence:
    def __init__(self, tree: Tree, kubelet_failure: Callable[[Kubelet], str | None]) -> None:
        self._tree = tree
        self._kubelet_failure = kubelet_failure
        self._has_started_a_container = False

    def gather(self, node: Platform) -> Findings:
        baseline = Baseline.stored(node)
        found = Findings(Network.read(node.snapshot).lost_since(baseline.network))
        if found.faults:
            return found
        kubelet = _readable_kubelet(node)
        unreached = kubelet and api_server.why_unreached(kubelet, self._tree)
        if unreached:
            found.awaited.append(unreached)
        # Without its API server a kubelet may not start, nor a runtime inside its unit. Their
        # faults are then no evidence, and are only waited out.
        of_kubelet = Findings(faults=found.awaited, awaited=found.awaited) if unreached else found
        for unit in baseline.units:
            _look_at_unit(unit, of_kubelet if unit == node.flavour.unit else found)
        self._look_at_runtime(node, of_kubelet if node.runtime_unit == node.flavour.unit else found)
        if kubelet and not (found.faults or found.awaited) and _should_run(node):
            try:
                if failure := self._kubelet_failure(kubelet):
                    found.faults.append(f"the kubelet is not healthy ({failure})")
            except NodetuneError as error:  # someone has stopped it
                found.awaited.append(str(error))
        return found

    def _look_at_runtime(self, node: Platform, found: Findings) -> None:
        runtime = node.runtime
        if runtime and _is_yet_to_start(runtime.unit):
            found.awaited.append(f"{runtime.unit} has yet to start")
            return
        has_runtime = node.is_running(runtime.unit) if runtime else _should_run(node)
        if self._has_started_a_container or not (has_runtime or _has_failed(node.runtime_unit)):
            return
        try:
            if not _runs_an_ordinary_pod(self._tree):
                container.start(runtime)
        except container.CannotTry as why:
            if not (node.work.pods or node.work.own):
                found.awaited.append(f"no pod has started, and no container can be tried: {why}")
        except NodetuneError as error:
            found.faults.append(f"the runtime starts no container ({error})")
        else:
            self._has_started_a_container = True


def _readable_kubelet(node: Platform) -> Kubelet | None:
    try:
        return node.kubelet
    except NodetuneError:  # its files are damaged, under any kernel arguments
        return None


def _look_at_unit(unit: str, found: Findings) -> None:
    """Look at a unit that ran under the old arguments."""
    if _is_yet_to_start(unit):
        found.awaited.append(f"{unit} has yet to start")
    elif commands.unit_property(unit, "ActiveState") == "inactive":
        found.faults.append(f"{unit} has not been started")


def _is_yet_to_start(unit: str) -> bool:
    inactive = commands.unit_property(unit, "ActiveState") == "inactive"
    return inactive and bool(commands.unit_property(unit, "Job"))


def _has_failed(unit: str) -> bool:
    """Return whether it has ended by itself. One that systemd will restart is `activating`."""
    return commands.unit_property(unit, "ActiveState") in ("failed", "activating")


def _should_run(node: Platform) -> bool:
    """Return whether the kubelet has run here before and has been started, unlike one to join."""
    kubelet = _readable_kubelet(node)
    if not (
        kubelet and node.snapshot.files.keys() & {kubelet.checkpoint_path, paths.KUBELET_BACKUP}
    ):
        return False
    return commands.unit_property(node.flavour.unit, "ActiveState") != "inactive"


def _runs_an_ordinary_pod(tree: Tree) -> bool:
    """A pod in the host's namespaces does not count: it can run where others cannot."""
    isolated, started = set(), set()
    for each in containers(tree):
        namespaces = {space.get("type") for space in each.spec["linux"].get("namespaces") or []}
        if not each.is_sandbox:
            started.add(each.pod_uid)
        elif {"pid", "network"} <= namespaces:
            isolated.add(each.pod_uid)
    return bool(isolated & started)
