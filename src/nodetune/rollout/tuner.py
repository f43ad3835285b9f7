"""What the tuner's DaemonSet runs: keeps its own node as the Node's label says, with no reboot."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nodetune import profiles
from nodetune.deploy import interrupt
from nodetune.errors import NodetuneError
from nodetune.model.node_labels import NO_PROFILE, PROFILE_LABEL, STARTUP_TAINT
from nodetune.model.profile import Profile
from nodetune.report.outcome import Outcome
from nodetune.rollout.cluster import Cluster, ClusterNode

POLL_S = 15
_AGAIN_S = 300
_AGAIN_WHILE_TAINTED_S = 30


@dataclass(frozen=True)
class Wanted:
    profile: Profile | None  # None: roll back
    drained: bool  # it is closed to new pods, and has only those that a drain would leave


@dataclass
class Tuner:
    cluster: Cluster
    name: str  # the Node's
    folder: Path  # of profiles
    converge: Callable[[Wanted], Outcome]
    agent_is_attached: Callable[[], bool]
    say: Callable[[str], None]
    _done: Wanted | None = None
    _outcome: Outcome | None = None
    _done_at: float = 0

    def run(self) -> None:
        while not interrupt.requested.is_set():
            try:
                self.reconcile()
            except NodetuneError as error:
                self.say(f"Error: {error}")
            interrupt.requested.wait(POLL_S)

    def reconcile(self) -> None:
        node = self.cluster.node(self.name)
        chosen = node.labels.get(PROFILE_LABEL)
        # A label goes missing by a slip of the hand, so that is no order to roll back.
        if chosen is None:
            return
        wanted = Wanted(self._profile(chosen), self._is_drained(node))
        outcome = self._outcome_of(wanted, tainted=node.has_taint(STARTUP_TAINT))
        if outcome.failure:
            return
        if node.has_taint(STARTUP_TAINT):
            self._lift_taint(wanted)

    def _profile(self, name: str) -> Profile | None:
        """Return the profile that the label's value names, or None if it orders a rollback."""
        file = self.folder / f"{name}.toml"
        if name == NO_PROFILE:
            if file.exists():
                raise NodetuneError(
                    f"the label {PROFILE_LABEL}={name} orders a rollback, "
                    f"but the ConfigMap has a {file.name}; rename that profile"
                )
            return None
        try:
            return profiles.merge([profiles.read_file(file if file.exists() else Path(name))])
        except NodetuneError as error:
            raise NodetuneError(f"the label {PROFILE_LABEL}={name}: {error}") from None

    def _is_drained(self, node: ClusterNode) -> bool:
        closed = node.has_taint(STARTUP_TAINT) or node.unschedulable
        return closed and all(pod.stays for pod in self.cluster.list_pods(self.name))

    def _outcome_of(self, wanted: Wanted, *, tainted: bool) -> Outcome:
        """Converge if what is wanted has changed, or work was left some time ago."""
        last, pause_s = self._outcome, _AGAIN_WHILE_TAINTED_S if tainted else _AGAIN_S
        if last and wanted == self._done:
            finished = not (last.failure or last.pending)
            if finished or time.monotonic() - self._done_at < pause_s:
                return last
        self._outcome = outcome = self.converge(wanted)
        self._done, self._done_at = wanted, time.monotonic()
        for change in outcome.pending:
            self.say(f"pending: {change}")
        self.say(f"Error: {outcome.failure}" if outcome.failure else outcome.state(dry=False))
        return outcome

    def _lift_taint(self, wanted: Wanted) -> None:
        if wanted.profile and wanted.profile.tiers.enabled and not self.agent_is_attached():
            self.say(f"the taint {STARTUP_TAINT} stays until the agent has attached")
            return
        self.cluster.remove_taint(self.name, STARTUP_TAINT)
        self.say(f"lifted the taint {STARTUP_TAINT}")
