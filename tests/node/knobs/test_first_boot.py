from dataclasses import replace

import pytest

from nodetune.model import paths
from nodetune.model.plan import Plan
from nodetune.node.apply.local.this_node import plan_for_this_hardware
from nodetune.node.boot.grub_files import CONFIG as GRUB_CONFIG
from nodetune.node.knobs import first_boot
from nodetune.node.knobs.knob import DesiredState


def wake(node):
    """What the two boot units do about kernel arguments. Returns whether it rebooted."""
    desired = DesiredState(plan_for_this_hardware(node.platform()))
    early = desired.plan.profile.first_boot == "reboot" and first_boot.before_reboot(
        node.platform(), desired
    )
    node.execute(early or first_boot.update_marker(node.platform(), desired))
    node.write(paths.PLAN, desired.plan.dump())
    return bool(early)


def why_missing(node):
    return first_boot.why_arguments_missing(node.platform(), DesiredState(node.platform().plan))


def from_another_shape(node):
    node.write(paths.PLAN, replace(node.platform().plan, fingerprint="other").dump())


@pytest.fixture
def any_shape(node):
    def bake(mode):
        profile = node.desired(first_boot=mode).plan.profile
        node.converge(DesiredState(Plan.for_any_shape(profile), b"program"))
        return node

    return bake


def test_one_reboot_loads_the_arguments_as_a_trial(any_shape):
    node = any_shape("reboot")
    assert wake(node)
    node.reboot()
    assert {"nodetune.trial", "nodetune.tuned"} <= set(node.platform().kernel_args)
    assert (wake(node), node.path(paths.ARGUMENTS_DUE).exists()) == (False, False)


def test_no_second_reboot_follows_one_that_did_nothing_even_on_changing_hardware(any_shape):
    node = any_shape("reboot")
    stock = node.read(GRUB_CONFIG)
    assert wake(node)
    for _ in range(2):
        node.write(GRUB_CONFIG, stock)
        node.reboot()
        assert (wake(node), why_missing(node)) == (False, first_boot.DID_NOT_TAKE)
        from_another_shape(node)


def test_deferred_arguments_become_an_ordinary_pending_reboot_at_the_next_apply(any_shape):
    node = any_shape("defer")
    assert (wake(node), why_missing(node)) == (False, first_boot.DEFERRED)
    assert "isolcpus" not in node.read(GRUB_CONFIG)
    assert ("reboot" in node.apply()[1][0], why_missing(node)) == (True, None)


def test_rollback_removes_the_unit_and_the_mark(node, any_shape):
    before = node.persistent_files()
    wake(any_shape("reboot"))
    node.rollback()
    assert (node.persistent_files(), node.path("/var/lib/nodetune").exists()) == (before, False)
