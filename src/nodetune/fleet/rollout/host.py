"""Brings one host to its desired state: drain, change, reboot, check and uncordon."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Protocol

from nodetune.fleet.host_config import HostConfig, is_this_machine
from nodetune.fleet.outcome import Outcome
from nodetune.fleet.remote import Remote
from nodetune.fleet.rollout import pods
from nodetune.fleet.rollout.drain import Deferred, Drain, wait
from nodetune.fleet.rollout.occupants import Occupants
from nodetune.fleet.rollout.options import Options
from nodetune.model import paths
from nodetune.model.changes import Disturbs, Remove, Write, flatten
from nodetune.model.check_result import CheckResult
from nodetune.model.errors import NodetuneError
from nodetune.node.apply.scheduling import Step
from nodetune.node.apply.step_run import StepResult, StepRun
from nodetune.node.knobs import kubelet
from nodetune.node.knobs.boot import trial_boot
from nodetune.node.platform import Platform
from nodetune.node.pods.work import Work
from nodetune.node.probes import room

_HELD = "work started after the changes were planned, so the node held back those that disturb it"


class Convergence(Enum):
    """How far a host has come towards its plan."""

    DEFERRED = auto()  # it is untouched
    HELD_BACK = auto()  # its work, or a knob's error, kept back changes that were meant for now
    STAGED = auto()  # it passed its checks, and the rest waits for a later run
    COMPLETE = auto()

    @property
    def counts_as_canary(self) -> bool:
        return self in (Convergence.STAGED, Convergence.COMPLETE)


class Gate(Protocol):
    """Runs the checks on a changed node. The keywords are those of `checking.runner.verify`."""

    def __call__(
        self, remote: Remote, *, pending: Collection[str], gpu_access: bool
    ) -> list[CheckResult]: ...


@dataclass
class Host:
    """One host's state during a rollout."""

    remote: Remote
    config: HostConfig
    steps_for: Callable[[HostConfig, Platform], list[Step]]
    check: Gate
    options: Options
    progress: Callable[[str], None]
    outcome: Outcome = field(default_factory=Outcome)
    drain: Drain | None = None  # None: it is in no cluster that we can reach
    why_no_drain: str = "it has joined a cluster since this run began"
    cordoned: bool = False  # by this run or an earlier one
    failed_checks: bool = False  # in this run or an earlier one
    is_busy: bool = False  # it has work that a drain would not simply evict
    current_step: str = ""  # the last step that it began
    _changed_knobs: set[str] = field(default_factory=set)
    _pending_knobs: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.remote.name

    def say(self, message: str) -> None:
        self.current_step = message
        self.progress(f"{self.name}: {message}")

    def survey(self) -> Platform:
        node = self._snapshot()
        self.failed_checks = paths.CHECKS_FAILED in node.snapshot.files
        self.is_busy = bool(node.work.disturbed_by(Disturbs.SERVICE))
        steps = self.steps_for(self.config, node)
        self.outcome = Outcome.from_steps(node, steps, diffs=self.options.diff)
        return node

    def must_be_drained(self, node: Platform) -> bool:
        """Return whether it needs a drain before it is taken out of service."""
        try:
            return self.options.drain and bool(node.kubelet and node.kubelet.joined)
        except NodetuneError:  # k3s and RKE2 keep the kubelet's flags in YAML, which may be damaged
            return True

    def check_capacity(self, node: Platform) -> None:
        """Refuse a change that the pods would not survive, and note a likely deferral."""
        if self.drain is None and self.must_be_drained(node):
            refusal = NodetuneError(
                f"it cannot be drained: {self.why_no_drain}",
                hint="pass --kubeconfig and --context, or drain it yourself and pass --no-drain",
            )
            if self.disrupts:
                raise refusal
            if self.outcome.pending:
                self.outcome.notes.append(str(refusal))
        after = node.after(flatten(self.outcome.changes + self.outcome.pending))
        node_pods = []
        if self.drain and (self.outcome.changes or self.outcome.pending):
            occupants = self.drain.occupants(node.work)
            node_pods = occupants.pods
            if self.disrupts:
                self._foresee_drain(occupants)
        elif node.work.pods and pods.loses_cpus(node, after):
            found = self.remote.call(room.least_requests)
            node_pods = [pods.PodInfo(pod.namespace, pod.name, pod.millicpus) for pod in found]
        if node_pods and (problem := pods.fit_problem(node_pods, node, after)):
            raise NodetuneError(problem, hint="move some of them, or change the profile")
        self.is_busy |= any(pod.has_gpu for pod in node_pods)

    @property
    def unfinished(self) -> bool:
        return self.cordoned or self.failed_checks

    @property
    def is_due(self) -> bool:
        """Whether the run has anything to do on it."""
        return not self.outcome.error and bool(
            self.outcome.changes or self.disrupts or self.unfinished
        )

    @property
    def disrupts(self) -> bool:
        """Whether the run will take it out of service. Restarts alone need only a drain."""
        outcome = self.outcome
        # A node with a damaged file might not come back.
        if not outcome.pending or outcome.knob_errors:
            return False
        return self.options.reboot or bool(self.drain and not outcome.needs_reboot)

    def converge(self, *, may_disrupt: bool) -> Convergence:
        """Drain the host if need be, change it, reboot it and check what is then in force.

        With `may_disrupt` false, a host that needs a drain or a reboot is deferred untouched.
        One that fails, or that work keeps from finishing, stays cordoned for the next run.
        """
        self.outcome.reset()
        self.remote.acquire_lock()
        # The survey may be hours old by now.
        node = self.survey()
        outcome, disrupts = self.outcome, self.disrupts
        try:
            self.check_capacity(node)
        finally:
            outcome.reset()
        try:
            if disrupts and not (may_disrupt or self.cordoned):
                raise Deferred(
                    "it now needs a drain or a reboot, and --max-unavailable is taken up"
                )
            node = self._clear_pods(node) if disrupts else node
        except Deferred as reason:
            outcome.notes.append(f"deferred, because {reason}")
            return Convergence.DEFERRED
        held = self._change(node, drained=disrupts and self.drain is not None)
        # Only a node that has been made ready for it is rebooted.
        if disrupts and self.options.reboot and outcome.pending and not outcome.knob_errors:
            node = self._reboot()
        if outcome.knob_errors:
            return Convergence.HELD_BACK
        if outcome.pending:
            self._check(node)
            return Convergence.HELD_BACK if disrupts or held else Convergence.STAGED
        if self.drain and self.cordoned:
            self.drain.await_ready(node.boot_id)
        self._check(node)
        if self.drain and self.cordoned:
            self.drain.uncordon()
            self.cordoned = False
        return Convergence.COMPLETE

    def read_work(self) -> Work:
        return self._snapshot().work

    def _snapshot(self) -> Platform:
        return self.remote.snapshot(self.config.profile)

    def _foresee_drain(self, occupants: Occupants) -> None:
        if reason := occupants.reason_to_defer(self.options):
            self.outcome.notes.append(f"it will be deferred, because {reason}")
        elif lost := occupants.data_lost(self.options):
            self.outcome.warnings.append(f"the drain deletes the local data of {lost}")

    def _clear_pods(self, node: Platform) -> Platform:
        if self.drain is None:
            return self._wait_for_work(node)
        self.drain.require_evictable()
        # Set first, since a cordon can take effect although its request fails.
        was_cordoned, self.cordoned = self.cordoned, True
        try:
            self.drain.run()
        except Deferred:
            self.cordoned = was_cordoned
            raise
        return self._snapshot()

    def _wait_for_work(self, node: Platform) -> Platform:
        """Make way for a reboot where there is no drain."""

        def running() -> str | None:
            return self._in_the_way_of_a_reboot(self.read_work())

        if not (work := self._in_the_way_of_a_reboot(node.work)):
            return node
        if self.options.gpu_pods != "wait":
            raise Deferred(f"it runs {work}; see --gpu-pods")
        if late := wait(running, self.options.gpu_timeout, self.say):
            raise Deferred(f"--gpu-timeout passed while waiting for {late}")
        return self._snapshot()

    def _in_the_way_of_a_reboot(self, work: Work) -> str | None:
        evict_pods = self.options.gpu_pods == "evict"
        return work.describe(work.in_the_way_of_a_reboot(evict_pods=evict_pods)) or None

    def _change(self, node: Platform, *, drained: bool = False) -> bool:
        """Make the changes that may be made now. Return whether the node held any back."""
        evicts = drained and self.options.gpu_pods == "evict" and not node.work.outside_pods
        consent = self.config.allow_restarts or evicts
        steps = self.steps_for(replace(self.config, allow_restarts=consent), node)
        outcome = self.outcome
        planned = Outcome.from_steps(node, steps, diffs=self.options.diff)
        outcome.pending, outcome.notes = planned.changes + planned.pending, planned.notes
        outcome.knob_errors = planned.knob_errors
        outcome.titles |= planned.titles
        outcome.diffs |= planned.diffs
        self._pending_knobs = {step.knob.name for step in steps if step.later}
        run = StepRun(steps)
        for step in run.due():
            self.say(step.knob.title)
            self._account_for(step, run.record(step, self.remote.execute(step.now)))
        if run.keeps_program:
            outcome.notes.append("nodetune-node stays until the rollback is complete")
        if run.held:
            outcome.notes.append(_HELD)
        return bool(run.held)

    def _account_for(self, step: Step, result: StepResult) -> None:
        outcome = self.outcome
        no_longer_pending = set(map(id, result.made + result.unmovable))
        outcome.pending = [c for c in outcome.pending if id(c) not in no_longer_pending]
        outcome.changes += result.made
        for change in result.unmovable:
            outcome.notes.append(f"unmovable, by the kernel's choice: {change.path}")
        if no_longer_pending:
            self._changed_knobs.add(step.knob.name)
        if result.held:
            self._pending_knobs.add(step.knob.name)

    def _reboot(self) -> Platform:
        node, outcome = self._snapshot(), self.outcome
        if is_this_machine(node):
            outcome.notes.append("not rebooted, because nodetune is running on it")
            return node
        self.say("rebooting")
        if not self.remote.reboot(evict_pods=self.options.gpu_pods == "evict"):
            self.say("it refused to reboot")
            work = self._in_the_way_of_a_reboot(self.read_work()) or "work that has since ended"
            outcome.notes.append(f"not rebooted, because it ran {work}")
            return node
        self.remote.await_boot(node.boot_id, self.options.reboot_timeout, self.say)
        outcome.rebooted = True
        self.remote.acquire_lock()
        node = self._snapshot()
        if trial_boot.fell_back(node):
            raise NodetuneError(
                trial_boot.why_it_fell_back(node),
                hint="see its console, then fix the profile or roll back",
            )
        if undone := node.snapshot.value(paths.KUBELET_UNDONE):
            raise NodetuneError(undone, hint=f"see `journalctl -u {node.flavour.unit}`")
        excused = self._change(node) or outcome.knob_errors or node.work.workloads
        if outcome.needs_reboot or (outcome.pending and not excused):
            raise NodetuneError(
                f"still pending after a reboot: {'; '.join(map(str, outcome.pending))}",
                hint="check that the node boots from the entries in its own /boot",
            )
        return node

    def _check(self, node: Platform) -> None:
        # A rollback ends `nodetune-node off`, and must be checked like any other.
        if not node.after(self.outcome.changes).switched_off:
            try:
                self._require_checks()
            except NodetuneError:
                self.failed_checks = True
                # The checks' failure is the one to report.
                with contextlib.suppress(NodetuneError):
                    self._mark_failed_checks()
                raise
        if self.failed_checks:
            self.remote.execute([Remove(paths.CHECKS_FAILED)])
            self.failed_checks = False

    def _require_checks(self) -> None:
        self.say("checking")
        # The static CPU manager's updates of a container can take its GPUs away.
        gpu_access = kubelet.KNOB.name in self._changed_knobs or self.outcome.rebooted
        checks = self.check(self.remote, pending=self._pending_knobs, gpu_access=gpu_access)
        self.outcome.checks = {"pass": 0, "fail": 0, "skip": 0}
        self.outcome.checks |= Counter(check["status"] for check in checks)
        if failed := [f"\n- {c['id']}: {c['detail']}" for c in checks if c["status"] == "fail"]:
            raise NodetuneError("changed, but then checks failed:" + "".join(failed))

    def _mark_failed_checks(self) -> None:
        # A rollback removes the mark, along with all else of ours.
        if paths.CHECKS_FAILED not in self._snapshot().snapshot.files:
            self.remote.execute([Write(paths.CHECKS_FAILED, "", None, None)])
