"""Runs the knobs' steps on this node, and prints each change."""

from __future__ import annotations

from nodetune.model.errors import NodetuneError
from nodetune.node.apply.executor import Executor
from nodetune.node.apply.scheduling import Step
from nodetune.node.knobs import toolkit


def run_steps(steps: list[Step], executor: Executor | None = None) -> None:
    """Execute every step, even after one has failed, and then raise the failures together."""
    executor = executor or Executor("/")
    failures = []
    for step in steps:
        if step.error:
            failures.append(step.error)
        # The next boot needs the program to finish a rollback.
        if not step.now or (failures and step.knob is toolkit.KNOB):
            continue
        try:
            unmovable = executor.execute(step.now).unmovable
        except NodetuneError as error:
            failures.append(str(error))
            continue
        for change in step.now:
            is_unmovable = getattr(change, "path", "") in unmovable
            print(f"{change} (unmovable)" if is_unmovable else change)
    if failures:
        raise NodetuneError("; ".join(failures))
