"""The one runner of steps, for a rollout, for a pyinfra deploy and on the node itself.

It says which step is due, and keeps account of what became of each. The caller takes a step to
the executor, since a pyinfra operation must yield its commands and cannot wait for them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nodetune.model.changes import Change, Set
from nodetune.node.apply.executor import Execution
from nodetune.node.apply.scheduling import Step
from nodetune.node.knobs import toolkit


@dataclass(frozen=True)
class StepResult:
    """What became of each of a step's changes."""

    made: list[Change]
    held: list[Change]  # they would have disturbed work that started after they were planned
    unmovable: list[Set]  # the kernel keeps these settings to itself


class StepRun:
    """One pass over a node's steps.

    run = StepRun(steps)
    for step in run.due():
        run.record(step, execute(step.now))

    A step for which nothing is recorded has failed. The caller decides whether to go on.
    """

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self._unrecorded = 0
        self.errors = [step.error for step in steps if step.error]  # these knobs have no changes
        self.held: list[Change] = []
        self.keeps_program = False

    def due(self) -> Iterator[Step]:
        """Yield each step that has changes to make now."""
        for step in self._steps:
            # A rollback removes nodetune-node last. The next boot needs it to finish the rest.
            removes_program = step is self._steps[-1] and step.knob is toolkit.KNOB
            if removes_program and (self.errors or self.held or self._unrecorded):
                self.keeps_program = True
            elif step.now:
                self._unrecorded += 1
                yield step

    def record(self, step: Step, execution: Execution) -> StepResult:
        result = StepResult([], [], [])
        for index, change in enumerate(step.now):
            if index in execution.held:
                result.held.append(change)
            elif isinstance(change, Set) and change.path in execution.unmovable:
                result.unmovable.append(change)
            else:
                result.made.append(change)
        self._unrecorded -= 1
        self.held += result.held
        return result
