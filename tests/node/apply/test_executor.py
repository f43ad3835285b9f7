import itertools
import os

import pytest

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.linux import files
from tests.stand_ins.node import StandInNode

KILLED = 9


def dies_at(sync_number, run):
    """With no chance to clean up. Returns whether the run got that far."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == KILLED
    try:
        syncs = itertools.count()
        files.sync = lambda path: next(syncs) == sync_number and os._exit(KILLED)
        run()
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
        if not dies_at(number, node.apply):
            break
        node.apply()
        assert node.persistent_files() == whole.persistent_files(), number
        node.rollback()
        assert node.persistent_files() == before, number
    assert number > 60


def test_a_file_that_is_masked_by_a_link_to_a_device_is_refused(node):
    node.path("/dev").mkdir()
    os.mkfifo(node.path("/dev/null"))
    node.path("/etc/systemd/system/nodetune-apply.service").symlink_to("/dev/null")
    with pytest.raises(NodetuneError, match="not a file; unmask"):
        node.apply()
    assert node.path("/dev/null").is_fifo()


def test_the_ledger_keeps_no_copy_of_the_rest_of_a_shared_file(node):
    config = "/etc/containerd/config.toml"
    node.write(config, f'# password = "hunter2"\r\n{node.read(config)}')
    before = node.persistent_files()
    node.apply()
    assert "hunter2" not in node.read(paths.LEDGER)
    node.rollback()
    assert node.persistent_files() == before
