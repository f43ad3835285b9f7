import os
from pathlib import Path

import pytest

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.node.linux import files
from tests.stand_ins.kills import killed_at_each_write
from tests.stand_ins.node import StandInNode


def all_files(node):
    """Returns each file's content. Of a link to a unit's run, whose ID is random, just its name."""
    found = {}
    for folder, _, names in os.walk(node.root):
        for path in (Path(folder, name) for name in names):
            found[path.relative_to(node.root)] = path.read_bytes() if path.is_file() else None
    return found


def test_a_run_killed_at_any_write_is_finished_by_the_next_and_can_be_undone(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "sync", lambda path: None)
    whole = StandInNode(tmp_path / "whole")
    before, desired = whole.persistent_files(), whole.desired()
    # A file is synced before its rename and after, so an odd stride takes both sides in turn.
    killed = killed_at_each_write(whole, lambda: whole.converge(desired), tmp_path, stride=3)
    assert len(killed) > 20
    tuned, rolled_back = whole.persistent_files(), []
    for node in killed:
        node.apply()
        assert node.persistent_files() == tuned, node.root
        # Most end up the same in every file, with their ledgers, and so would their rollbacks.
        if (finished := all_files(node)) not in rolled_back:
            rolled_back.append(finished)
            node.rollback()
            assert node.persistent_files() == before, node.root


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
