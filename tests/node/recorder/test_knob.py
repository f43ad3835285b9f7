"""The flight recorder's unit, and its history."""

from nodetune.model import paths

UNIT_FILE = f"{paths.UNIT_FOLDER}/{paths.RECORDER_UNIT}"


def test_turning_it_off_stops_it_and_keeps_the_history(node):
    node.apply()
    assert node.platform().is_running(paths.RECORDER_UNIT)
    node.write(paths.HISTORY, "a week")
    node.apply(recorder={"enabled": False})
    assert not node.platform().is_running(paths.RECORDER_UNIT)
    assert (node.path(UNIT_FILE).exists(), node.read(paths.HISTORY)) == (False, "a week")
    node.rollback()
    assert not node.path(paths.RECORDER_FOLDER).exists()


def test_a_profile_that_never_had_it_leaves_nothing(node):
    node.apply(recorder={"enabled": False})
    assert not node.path(paths.RECORDER_FOLDER).exists()
    assert not node.path(UNIT_FILE).exists()


def test_its_rings_are_not_held_to_an_allowance_that_others_share(node):
    node.apply()
    assert "\nLimitMEMLOCK=infinity\n" in node.read(UNIT_FILE)
