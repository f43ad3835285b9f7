import itertools
import os

from nodetune.node import files
from tests.stand_ins.node import StandInNode

KILLED = 9


def apply_and_die_at(node, sync_number):
    """With no chance to clean up. Returns whether the run got that far."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == KILLED
    try:
        syncs = itertools.count()
        files.sync = lambda path: next(syncs) == sync_number and os._exit(KILLED)
        node.apply()
    finally:
        os._exit(0)


def test_a_run_killed_at_any_write_is_finished_by_the_next_and_can_be_undone(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "sync", lambda path: None)
    whole = StandInNode(tmp_path / "whole")
    before = whole.persistent_files()
    whole.apply()
    # A file is synced before its rename and after, so an odd stride takes both sides in turn.
    for number in itertools.count(0, 3):
        node = StandInNode(tmp_path / str(number))
        if not apply_and_die_at(node, number):
            break
        node.apply()
        assert node.persistent_files() == whole.persistent_files(), number
        node.rollback()
        assert node.persistent_files() == before, number
    assert number > 60
