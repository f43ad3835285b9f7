"""What a release stored opens whole in every later one. The files in v1/ are never regenerated."""

from pathlib import Path

from nodetune.model import paths
from nodetune.model.archive import load_machine
from nodetune.model.machine import Machine
from nodetune.model.plan import Plan
from nodetune.node.agent.originals import Originals
from nodetune.tiers import Setting

V1 = Path(__file__).parent / "v1"


def test_a_plan_still_stands_on_its_hardware(node):
    plan = Plan.load((V1 / "plan.json").read_text())
    assert (str(plan.housekeeping), plan.profile.tiers.batch_namespaces) == ("0,4", ("jobs",))
    assert plan.fingerprint == node.look().machine.fingerprint


def test_a_ledger_still_rolls_back(node):
    before = node.persistent_files()
    node.apply()
    node.write(paths.LEDGER, (V1 / "ledger.json").read_text())
    node.rollback()
    assert node.persistent_files() == before


def test_a_capture_still_reads():
    machine = Machine.read(load_machine(V1 / "capture.tar.gz"))
    assert (str(machine.online), [gpu.numa_node for gpu in machine.gpus]) == ("0-7", [0, 1])


def test_the_agents_originals_still_read():
    assert Originals(str(V1 / "originals.json")).of("kubepods/pod1", Setting(10000)) == Setting(39)
