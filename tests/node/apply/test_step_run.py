from dataclasses import replace

import pytest

from nodetune.model.changes import Remove, Set
from nodetune.node.apply.executor import Execution
from nodetune.node.apply.scheduling import Step
from nodetune.node.apply.step_run import StepResult, StepRun
from nodetune.node.knobs import irqs, toolkit

MOVES = [Set(f"/proc/irq/{irq}/smp_affinity_list", "0", "1", None) for irq in (24, 25, 26)]
IRQS = Step(irqs.KNOB, MOVES, [])
TOOLKIT = Step(toolkit.KNOB, [Remove("/usr/local/sbin/nodetune-node")], [])


def test_each_change_is_made_or_held_or_unmovable():
    result = StepRun([IRQS]).record(IRQS, Execution(unmovable=[MOVES[2].path], held=[1]))
    assert result == StepResult(made=MOVES[:1], held=MOVES[1:2], unmovable=MOVES[2:])


@pytest.mark.parametrize(
    ("first", "execution", "removed"),
    [
        (IRQS, Execution(), True),
        (IRQS, Execution(held=[0]), False),
        (IRQS, None, False),
        (replace(IRQS, now=[], error="damaged"), None, False),
    ],
    ids=["complete", "held", "failed", "knob-error"],
)
def test_a_rollback_removes_the_program_only_once_all_else_is_done(first, execution, removed):
    run, taken = StepRun([first, TOOLKIT]), []
    for step in run.due():
        taken.append(step)
        if execution:
            run.record(step, execution)
    assert (TOOLKIT in taken, run.keeps_program) == (removed, not removed)


def test_tuning_installs_the_program_whatever_another_knob_does():
    broken = replace(IRQS, now=[], error="damaged")
    assert list(StepRun([broken, TOOLKIT, IRQS]).due()) == [TOOLKIT, IRQS]
