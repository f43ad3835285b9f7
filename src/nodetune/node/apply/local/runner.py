"""Runs the knobs' steps on this node, and prints each change."""

from __future__ import annotations

from nodetune.model.errors import NodetuneError
from nodetune.node.apply.executor import Executor
from nodetune.node.apply.scheduling import Step
from nodetune.node.apply.step_run import StepRun


def run_steps(steps: list[Step], executor: Executor | None = None) -> None:
    """Execute every step, even after one has failed, and then raise the failures together."""
    executor = executor or Executor("/")
    run, failures = StepRun(steps), []
    for step in run.due():
        try:
            result = run.record(step, executor.execute(step.now))
        except NodetuneError as error:
            failures.append(str(error))
            continue
        for change in step.now:
            print(f"{change} (unmovable)" if change in result.unmovable else change)
    if run.errors or failures:
        raise NodetuneError("; ".join(run.errors + failures))
