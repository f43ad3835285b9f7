"""Ends a trial boot once the node has proved useful, or reboots a free node into its fallback."""

from __future__ import annotations

import time
from collections.abc import Callable

from nodetune.model import paths
from nodetune.model.changes import Disturbs, Run
from nodetune.model.errors import NodetuneError
from nodetune.node.apply import lock
from nodetune.node.apply.executor import Executor
from nodetune.node.apply.trial.evidence import Evidence, Findings
from nodetune.node.knobs.boot import trial_boot
from nodetune.node.platform import Platform

# A link or a lease can be slow to come, so a fault counts only once it has lasted this long.
FAULT_S = 120
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 5, 30
_REBOOT = Run("reboot, to fall back", ["systemctl", "--no-block", "reboot"], Disturbs.NODE)


class Judge:
    def __init__(
        self, read_node: Callable[[], Platform], evidence: Evidence, executor: Executor
    ) -> None:
        self._read_node = read_node
        self._evidence = evidence
        self._executor = executor

    def look(self) -> Findings | None:
        """End the trial if the node is useful. Return what keeps it open, or None if it is over."""
        with lock.exclusive(f"{paths.LOCK}.trial"):
            node = self._read_node()
            if not trial_boot.is_open(node):
                return None
            found = self._evidence.gather(node)
            if found.faults or found.awaited:
                return found
            # Gathering takes a while, in which a run may have set up another trial.
            if trial_boot.is_open(node := self._read_node()):
                self._executor.execute(trial_boot.uninstall(node))
                print("the new kernel arguments are kept", flush=True)
            return None

    def watch(self, seconds: float) -> Findings | None:
        """Look until the trial is over, or for about this long. Return as `look` does.

        Raise NodetuneError once the node is rebooting into its fallback.
        """
        started, pause = time.monotonic(), _FIRST_PAUSE_S
        faulty_since, said = None, ""
        while True:
            looked_at = time.monotonic()
            found = self.look()
            if found is None:
                return None
            if str(found) != said:
                print(f"the trial boot goes on: {found}", flush=True)
                said = str(found)
            if not found.faults:
                faulty_since = None
            elif faulty_since is None:
                faulty_since = looked_at
            is_young = faulty_since is not None and time.monotonic() - faulty_since < FAULT_S
            if found.faults and not is_young:
                self._fall_back_if_free("; ".join(found.faults))
            if time.monotonic() - started >= seconds and not is_young:
                return found
            time.sleep(pause)
            if time.monotonic() - started >= FAULT_S:
                pause = _LONGEST_PAUSE_S

    def _fall_back_if_free(self, cause: str) -> None:
        node = self._read_node()
        if not trial_boot.is_open(node) or node.work.disturbed_by(Disturbs.NODE):
            return
        if not self._executor.execute([*trial_boot.give_up(node, cause), _REBOOT]).held:
            raise NodetuneError(f"rebooting into the old kernel arguments: {cause}")
