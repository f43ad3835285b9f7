"""Brings hosts to their goal in batches: change, reboot if asked, and confirm."""

from collections.abc import Callable
from dataclasses import dataclass, field

from nodetune.deploy import fleet
from nodetune.deploy.intent import is_this_machine
from nodetune.deploy.remote import Remote
from nodetune.errors import NodetuneError
from nodetune.knobs import Step
from nodetune.model.platform import Platform
from nodetune.report.outcome import Outcome

StepsFor = Callable[[Remote, Platform], list[Step]]


@dataclass
class Rollout:
    steps_for: StepsFor
    progress: Callable[[str], None]
    confirm: Callable[[Remote], None]  # raises where a changed node is not as it should be
    reboot: bool = False
    reboot_timeout_s: int = 900
    max_unavailable: int = 1
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def survey(self, remotes: list[Remote]) -> None:
        """Looks at every host, and changes none."""

        def look(remote: Remote) -> Outcome:
            node = remote.look()
            return Outcome.foreseen(node, self.steps_for(remote, node))

        for name, found in fleet.each(remotes, look).items():
            self.outcomes[name] = (
                Outcome(error=found) if isinstance(found, NodetuneError) else found
            )

    def has_work(self, name: str) -> bool:
        outcome = self.outcomes[name]
        return not outcome.error and bool(outcome.changes or (self.reboot and outcome.pending))

    def run(self, remotes: list[Remote]) -> None:
        """Stops after a batch in which a host failed; the hosts after it stay pending."""
        waiting = [remote for remote in remotes if self.has_work(remote.name)]
        for start in range(0, len(waiting), self.max_unavailable):
            batch = waiting[start : start + self.max_unavailable]
            results = fleet.each(batch, self._converge, len(batch))
            for name, error in results.items():
                self.outcomes[name].error = error
            if any(results.values()):
                for remote in waiting[start + len(batch) :]:
                    self.outcomes[remote.name].postpone("not started, because another host failed")
                return

    def _converge(self, remote: Remote) -> None:
        outcome = self.outcomes[remote.name] = Outcome()
        # The survey may be minutes old by now, and pods may have started since.
        node = remote.look()
        self._change(remote, node, outcome)
        if self.reboot and outcome.pending:
            node = remote.look() if outcome.changes else node
            if obstacle := _reboot_obstacle(node):
                outcome.notes.append(obstacle)
                return
            self.progress(f"{remote.name}: rebooting")
            remote.reboot(node.boot_id, self.reboot_timeout_s)
            outcome.rebooted = True
            self._change(remote, remote.look(), outcome)
            if outcome.pending:
                raise NodetuneError(
                    f"still pending after a reboot: {'; '.join(map(str, outcome.pending))}",
                    hint="check that the node boots from the GRUB configuration in /boot/grub",
                )
        if not outcome.pending and not node.switched_off:
            self.confirm(remote)

    def _change(self, remote: Remote, node: Platform, outcome: Outcome) -> None:
        steps = self.steps_for(remote, node)
        foreseen = Outcome.foreseen(node, steps)
        outcome.pending, outcome.notes = foreseen.pending, foreseen.notes
        for step in steps:
            if step.now:
                self.progress(f"{remote.name}: {step.knob.title}")
                unmovable = remote.execute(step.now)
                outcome.changes += [c for c in step.now if getattr(c, "path", "") not in unmovable]
                outcome.notes += [
                    f"unmovable, by the kernel's choice: {path}" for path in unmovable
                ]


def _reboot_obstacle(node: Platform) -> str | None:
    if is_this_machine(node):
        return "not rebooted, because nodetune is running on it; reboot it yourself"
    if node.running_gpu_pods:
        return "not rebooted, because GPU pods are running; drain it and run again"
    return None
