"""An image that has not been booted: its files are those that `nodetune bake` would leave."""

import contextlib
import os
import zipfile
from dataclasses import replace

import pytest

from nodetune.errors import InputError, NodetuneError
from nodetune.knobs import boot_args
from nodetune.knobs import image as baked
from nodetune.knobs.knob import DesiredState
from nodetune.knobs.reads import snapshot_arguments
from nodetune.model import cmdline, paths
from nodetune.model.changes import Forget
from nodetune.model.snapshot import Snapshot
from nodetune.model.tree import ImageRoot
from nodetune.node.image import snapshot
from nodetune.platforms.boot import boot_loader
from nodetune.platforms.platform import Platform


@pytest.fixture(scope="module")
def image(pytestconfig):
    try:
        return Platform(
            Snapshot(**snapshot(**snapshot_arguments(), root=pytestconfig.getoption("image_root")))
        )
    except NodetuneError as error:
        pytest.fail(str(error), pytrace=False)


@pytest.fixture
def desired(image):
    with contextlib.suppress(InputError):  # image_holds_a_plan says what is wrong with it
        if image.plan:
            return DesiredState(image.plan)
    pytest.skip("the image has no plan")


def test_image_holds_a_plan(image, pytestconfig, say):
    """The image was baked, and with this profile.

    Fix: Run `nodetune bake` as the last step of the image's build.
    """
    plan, asked = image.plan, pytestconfig.nodetune_profile
    assert plan, "the image has no plan"
    same = not asked or replace(asked, limits=plan.profile.limits) == plan.profile
    assert same, "the image's plan is for another profile"
    shape = f"housekeeping {plan.housekeeping}" if plan.fingerprint else "for any shape"
    say("; ".join([shape, *image.fit(plan).warnings]))


def test_image_holds_a_whole_program(desired, pytestconfig):
    """nodetune-node is undamaged and executable.

    Fix: Run `nodetune bake` as the last step of the image's build.
    """
    program = ImageRoot(pytestconfig.getoption("image_root")).real(paths.PROGRAM)
    assert zipfile.is_zipfile(program), f"{paths.PROGRAM} is missing or cut short"
    with zipfile.ZipFile(program) as archive:
        assert archive.testzip() is None, f"{paths.PROGRAM} is damaged"
    assert os.stat(program).st_mode & 0o100, f"{paths.PROGRAM} is not executable"


def test_image_passes_preflight(image, desired, expect_none):
    """The image's kernel, boot loader, kubelet and runtime can take the plan.

    Fix: Fix what it names, and bake again.
    """
    expect_none(baked.problems(image, desired))


def test_image_boots_with_the_kernel_arguments(image, desired, expect_none):
    """The image's boot entries have the plan's arguments.

    Fix: Run `nodetune bake` as the last step of the image's build.
    """
    wanted = boot_args.wanted_words(desired)
    if not wanted:
        pytest.skip(
            "it has none until it knows its hardware"
            if desired.plan.profile.cpus.partition
            else "the profile has no kernel arguments"
        )
    expect_none(_needs(image, desired, lambda knob: knob == "boot_args"))
    try:
        words = boot_loader(image).next_arguments()
    except InputError as error:  # image_passes_preflight fails, unless GRUB is yet to be installed
        pytest.skip(str(error))
    assert cmdline.carries(words, wanted), "the default boot entry lacks them"


def test_image_has_the_plans_files_and_units(image, desired, expect_none):
    """No later build step has changed a file or disabled a unit of nodetune's.

    Fix: Run `nodetune bake` as the last step of the image's build.
    """
    judged_apart = {"state", *["boot_args"] * bool(boot_args.wanted_words(desired))}
    expect_none(_needs(image, desired, lambda knob: knob not in judged_apart))


def test_image_holds_no_state_of_another_node(image, desired, expect_none, say):
    """The image has no checkpoint that could stop the kubelet.

    Fix: Run `nodetune bake` as the last step of the image's build.
    """
    expect_none(_needs(image, desired, lambda knob: knob == "state"))
    say("; ".join(baked.notes(image)))


def _needs(image, desired, chosen):
    return [
        f"needs: {change}"
        for step in baked.steps(image, desired)
        if chosen(step.knob.name)
        for change in step.now
        if not isinstance(change, Forget)
    ]
