"""The node holds the plan, and will apply it again at its next boot."""


def test_node_can_be_examined(examination, say):
    machine = examination.node.machine
    assert machine.online, "no CPU is online"
    say(f"{len(machine.online)} CPUs, {len(machine.gpus)} GPUs")


def test_plan_is_in_force(examination, expect_none):
    node = examination.node
    assert node.plan, "the node has no plan"
    assert not node.switched_off, "it was switched off with `nodetune-node off`"
    assert node.plan == examination.plan, "the node's plan is for another profile or other hardware"
    assert node.snapshot.facts["program_digest"], "nodetune-node is missing"
    expect_none(f"needs: {change}" for change in examination.drift("toolkit"))
